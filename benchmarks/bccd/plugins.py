"""The faults, as hooks that mmoom knows nothing of."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

import tools.demokit.faults  # noqa: F401 (registers MemoryCapHook)
from tests.support.faults import AtMost

HOOKS.register_module(module=AtMost)


@HOOKS.register_module()
class PoisonHook(Hook):
    """Puts a NaN into one pixel of every 50th batch."""

    def before_train_iter(self, runner: Runner, data_batch: Any, **_: Any) -> None:
        if runner.iter % 50 == 24:
            data_batch['inputs'][0] = data_batch['inputs'][0].float()
            data_batch['inputs'][0][0, 0, 0] = float('nan')
