"""The MMEngine hook that reports memory leaks."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmoom.hooks.base import GuardHook, options_of
from mmoom.integrations.mmengine.checkpoint import (
    bytes_to_save,
    remember_epoch_start,
    save_rescue_checkpoint,
)
from mmoom.integrations.mmengine.ending import Ending, is_nested
from mmoom.integrations.mmengine.runner import journal_of, loop_of, peers_of, roots_of
from mmoom.integrations.mmengine.safe_loading import accept_own_checkpoints
from mmoom.leaks.results import ResultsWatch
from mmoom.leaks.watch import LeakWatch, checked_stop_on_leak
from mmoom.memory.process import trim_forked_workers
from mmoom.oom.policy import OOMOptions
from mmoom.registry import register
from mmoom.utils.models import device_of
from mmoom.utils.patching import patched_method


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
        self._cleanup = ExitStack()
        # An iteration-based loop forks its workers before it calls any hook.
        trim_forked_workers()

    def before_run(self, runner: Runner) -> None:
        if is_nested(runner):
            return
        self.after_run(runner)  # it isn't called after an error
        if not _has_guard(runner):
            accept_own_checkpoints(runner, self._cleanup)
            if isinstance(runner, Runner):
                self._cleanup.callback(Ending(runner).close)

    def after_run(self, runner: Runner) -> None:
        if not is_nested(runner):
            self._cleanup.close()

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
            holds_gradients=lambda: _holds_gradients(runner),
            device_limit=options_of(runner).get(OOMOptions, OOMOptions()).limit,
            last_iteration=runner.max_iters,
            stop_on_leak=self.stop_on_leak,
            bounded_types=(HistoryBuffer,),
        )
        processor = runner.log_processor
        with_gauges = functools.partial(self._add_gauges, processor.get_log_after_iter)
        self._cleanup.enter_context(patched_method(processor, 'get_log_after_iter', with_gauges))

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
        journal_of(runner)
        self._watch.after_step()
        self._watch.plot()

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
        if not _has_guard(runner):
            journal = journal_of(runner)
            journal.conclude(peers_of(runner).gather(journal.advice))

    def _add_gauges(
        self, get_log: Callable[..., Any], runner: Runner, batch_idx: int, mode: str
    ) -> Any:
        """Tools read a record of ours as a step of its own, so the gauges join the logger's.

        The message hub is not used, because it would put every gauge on every log line.
        """
        scalars, line = get_log(runner, batch_idx, mode)
        if mode == 'train' and self._watch is not None:
            # MLflow keeps a file for each name, so `memory/...` would clash with `memory`.
            sizes = self._watch.reading.items()
            scalars.update({f'mmoom/memory/{name}': size / 2**20 for name, size in sizes})
        return scalars, line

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


def _has_guard(runner: Runner) -> bool:
    """Then that hook records the run's end, and says what to do next."""
    return any(isinstance(hook, GuardHook) for hook in runner.hooks)


def _holds_gradients(runner: Runner) -> bool:
    """Between steps, `should_update` tells whether the last step made an update."""
    wrapper = runner.optim_wrapper
    wrappers = wrapper.values() if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    return not all(one.should_update() for one in wrappers if hasattr(one, 'should_update'))
