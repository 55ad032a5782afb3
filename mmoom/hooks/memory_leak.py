"""The MMEngine hook that reports memory leaks."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook, LoggerHook
from mmengine.logging import HistoryBuffer
from mmengine.runner import Runner

from mmoom.hooks.base import GuardHook
from mmoom.integrations.mmengine.checkpoint import (
    bytes_to_save,
    remember_epoch_start,
    save_rescue_checkpoint,
)
from mmoom.integrations.mmengine.runner import journal_of, loop_of, peers_of, roots_of
from mmoom.leaks.results import ResultsWatch
from mmoom.leaks.watch import LeakWatch, checked_stop_on_leak
from mmoom.memory.process import trim_forked_workers
from mmoom.registry import register
from mmoom.utils.forward_state import device_of


@register
class MemoryLeakHook(Hook):
    """Reports what leaks memory and when memory will run out, and saves a checkpoint before then.

    Args:
        stop_on_leak: End the run with `TrainingStopped` at the first leak. Useful in CI.
    """

    # Runs before LoggerHook, which resets CUDA's peak statistics.
    priority = 'NORMAL'

    def __init__(self, *, stop_on_leak: bool = False) -> None:
        self.stop_on_leak = checked_stop_on_leak(stop_on_leak)
        self._watch: LeakWatch | None = None
        self._results: list[ResultsWatch] = []
        self._plot_interval = 50
        # An iteration-based loop forks its workers before it calls any hook.
        trim_forked_workers()

    def before_train(self, runner: Runner) -> None:
        self._watch = LeakWatch(
            journal_of(runner),
            peers_of(runner),
            device_of(runner.model),
            lambda: roots_of(runner),
            save_checkpoint=lambda: save_rescue_checkpoint(
                runner, 'low_memory.pth', for_resume=True
            ),
            checkpoint_bytes=bytes_to_save(runner),
            last_iteration=runner.max_iters,
            stop_on_leak=self.stop_on_leak,
            bounded_types=(HistoryBuffer,),
        )
        for hook in runner.hooks:
            if isinstance(hook, LoggerHook):
                self._plot_interval = hook.interval

    def before_train_epoch(self, runner: Runner) -> None:
        with journal_of(runner).optional("note the epoch's start"):
            remember_epoch_start(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._watch is not None:
            journal_of(runner)  # brings its iteration up to date
            self._watch.before_step()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._watch is None:
            return
        journal, reading = journal_of(runner), self._watch.reading
        self._watch.after_step()
        self._watch.plot()
        # LoggerHook uses the backends next, and the second of two calls in a row costs far less.
        if self.every_n_train_iters(runner, self._plot_interval):
            # The message hub is not used, because it would put every gauge on every log line.
            with journal.optional('plot memory use'):
                mebibytes = {f'memory/{name}': size / 2**20 for name, size in reading.items()}
                runner.visualizer.add_scalars(mebibytes, step=journal.iteration)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._watch is not None:
            self._watch.mark('epoch')

    def after_val_iter(self, runner: Runner, batch_idx: int, *_: Any, **__: Any) -> None:
        self._watch_results(runner, 'val', batch_idx)

    def after_test_iter(self, runner: Runner, batch_idx: int, *_: Any, **__: Any) -> None:
        self._watch_results(runner, 'test', batch_idx)

    def after_test(self, runner: Runner) -> None:
        self._results = []

    def after_val(self, runner: Runner) -> None:
        self._results = []
        if self._watch is not None:
            self._watch.mark('validation')

    def after_train(self, runner: Runner) -> None:
        self._watch = None
        if not any(isinstance(hook, GuardHook) for hook in runner.hooks):  # or that one does it
            journal = journal_of(runner)
            journal.conclude(peers_of(runner).gather(journal.advice))

    def _watch_results(self, runner: Runner, phase: str, batch_idx: int) -> None:
        journal = journal_of(runner, phase, batch_idx)
        with journal.optional('look for results that pile up'):
            if batch_idx == 0:
                device, batches = device_of(runner.model), len(loop_of(runner, phase).dataloader)
                self._results = [
                    ResultsWatch(memory, device, batches, lambda: roots_of(runner), journal)
                    for memory in ['host'] + ['device'] * (device.type == 'cuda')
                ]
            for watch in self._results:
                watch.after_batch(batch_idx + 1)
