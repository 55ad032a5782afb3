"""Keep LoggerHook's `memory` true, although mmoom resets the counter behind it to measure."""

from __future__ import annotations

from typing import Any, ContextManager

import torch
from mmengine.runner import Runner

from mmoom.memory.cuda import take_peak_before_resets
from mmoom.utils.patching import patched, patched_method


def logging_true_peaks(runner: Runner) -> ContextManager[None]:
    get_log = runner.log_processor.get_log_after_iter
    take_peak_before_resets()  # it is another run's

    def get_true_log(*args: Any, **kwargs: Any) -> Any:
        earlier, read = take_peak_before_resets(), torch.cuda.max_memory_allocated

        def true_peak(device: Any = None) -> int:
            return max(earlier, read(device))

        with patched(torch.cuda, 'max_memory_allocated', true_peak):
            return get_log(*args, **kwargs)

    return patched_method(runner.log_processor, 'get_log_after_iter', get_true_log)
