"""The MMEngine hook that reports memory leaks."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mmengine.runner import Runner

from mmoom.hooks.auto_batch import budget_of
from mmoom.hooks.base import BaseHook, session_of
from mmoom.integrations.mmengine.runner import journal_of, loop_of, roots_of
from mmoom.leaks.results import ResultsWatch, spaces_for
from mmoom.leaks.watch import LeakOptions, LeakWatch
from mmoom.memory.process import trim_forked_workers
from mmoom.registry import register
from mmoom.utils.models import device_of
from mmoom.utils.patching import patched_method


@register
class MemoryLeakHook(BaseHook):
    """Reports what leaks memory and when memory will run out, and saves a checkpoint before then.

    Args:
        stop_on_leak: End the run with `TrainingStopped` at the first leak. Useful in CI.
    """

    # Runs before LoggerHook, which resets CUDA's peak statistics.
    priority = 'NORMAL'

    def __init__(self, *, stop_on_leak: bool = False) -> None:
        super().__init__(LeakOptions(stop_on_leak))
        self._results: list[ResultsWatch] = []
        # An iteration-based loop forks its workers before it calls any hook.
        trim_forked_workers()

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        processor = runner.log_processor
        with_gauges = functools.partial(_add_gauges, processor.get_log_after_iter)
        self._cleanup.enter_context(patched_method(processor, 'get_log_after_iter', with_gauges))

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        if watch := _watch_of(runner):
            watch.after_step()

    def after_train_epoch(self, runner: Runner) -> None:
        if watch := _watch_of(runner):
            watch.mark('epoch')

    def after_val_iter(self, runner: Runner, batch_idx: int, *_: Any, **__: Any) -> None:
        self._watch_results(runner, 'val', batch_idx)

    def after_test_iter(self, runner: Runner, batch_idx: int, *_: Any, **__: Any) -> None:
        self._watch_results(runner, 'test', batch_idx)

    def after_test(self, runner: Runner) -> None:
        self._results = []

    def after_val(self, runner: Runner) -> None:
        self._results = []
        if watch := _watch_of(runner):
            watch.mark('validation')

    def _watch_results(self, runner: Runner, phase: str, batch_idx: int) -> None:
        if not self._is_first(runner, MemoryLeakHook):
            return
        journal = journal_of(runner, phase, batch_idx)
        with journal.optional('look for results that pile up'):
            if batch_idx == 0:
                device, batches = device_of(runner.model), len(loop_of(runner, phase).dataloader)
                self._results = [
                    ResultsWatch(space, batches, lambda: roots_of(runner), journal)
                    for space in spaces_for(device, budget_of(runner, phase))
                ]
            for watch in self._results:
                watch.after_batch(batch_idx + 1)


def _watch_of(runner: Runner) -> LeakWatch | None:
    session = session_of(runner)
    return None if session is None else session.run.leaks


def _add_gauges(get_log: Callable[..., Any], runner: Runner, batch_idx: int, mode: str) -> Any:
    """Tools read a record of ours as a step of its own, so the gauges join the logger's.

    The message hub is not used, because it would put every gauge on every log line.
    """
    scalars, line = get_log(runner, batch_idx, mode)
    if mode == 'train' and (watch := _watch_of(runner)):
        # MLflow keeps a file for each name, so `memory/...` would clash with `memory`.
        sizes = watch.reading.items()
        scalars.update({f'mmoom/memory/{name}': size / 2**20 for name, size in sizes})
    return scalars, line
