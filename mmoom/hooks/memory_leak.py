"""The MMEngine hook that reports memory leaks."""

from __future__ import annotations

from typing import Any

from mmengine.runner import Runner

from mmoom.hooks.auto_batch import budget_of
from mmoom.hooks.base import BaseHook, session_of
from mmoom.integrations.mmengine.runner import batches_in, journal_of, loop_of, roots_of
from mmoom.leaks.results import ResultsWatch, spaces_for
from mmoom.leaks.watch import LeakOptions, LeakWatch
from mmoom.memory.process import trim_forked_workers
from mmoom.registry import register
from mmoom.utils.models import device_of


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
                device, batches = device_of(runner.model), batches_in(loop_of(runner, phase))
                self._results = [
                    ResultsWatch(space, batches, lambda: roots_of(runner), journal)
                    for space in spaces_for(device, budget_of(runner, phase))
                ]
            for watch in self._results:
                watch.after_batch(batch_idx + 1)


def _watch_of(runner: Runner) -> LeakWatch | None:
    session = session_of(runner)
    return None if session is None else session.run.leaks
