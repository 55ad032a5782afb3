"""Record a run's start and its end. mmengine calls no hook after an error."""

from __future__ import annotations

import functools
from typing import Any, Callable
from weakref import WeakSet

from mmengine.runner import BaseLoop, Runner, TestLoop

from mmoom.errors import TrainingStopped
from mmoom.events.journal import Journal
from mmoom.integrations.mmengine.private import PREPARATIONS
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.utils.patching import Interception

_PHASES = ('train', 'val', 'test')
_IN_A_LOOP: WeakSet[Runner] = WeakSet()


def is_nested(runner: Runner) -> bool:
    """In `before_run` or `after_run`: has a hook started this run from within another?"""
    return runner in _IN_A_LOOP


class Ending:
    """Build it in `before_run`, which doesn't say which loop is about to run.

    `after_error` is called if an error ends the loop.
    """

    def __init__(self, runner: Runner, after_error: Callable[[], None] = lambda: None) -> None:
        self._runner, self._after_error = runner, after_error
        self._armed: list[Interception] = []
        # `runner.val_loop` would build a loop that is still a config.
        loops = [loop for loop in vars(runner).values() if isinstance(loop, BaseLoop)]
        for loop in loops:
            self._arm(loop, 'run', functools.partial(self._run, _phase_of(loop)))
        first = min(map(_phase_of, loops), key=_PHASES.index, default='train')
        for name in PREPARATIONS:
            if hasattr(runner, name):
                self._arm(runner, name, functools.partial(self._beside_loop, first))

    def close(self) -> None:
        while self._armed:
            self._armed.pop().disarm()

    def _arm(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._armed.append(Interception())
        self._armed[-1].arm(owner, name, around)

    def _beside_loop(self, phase: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            self.close()
            self._end(phase, error)
            raise

    def _run(self, phase: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.close()  # a validation within training is no run of its own
        self._journal(phase).note_start()
        try:
            _IN_A_LOOP.add(self._runner)
            result = run(*args, **kwargs)
        except BaseException as error:
            self._end(phase, error)
            with self._journal(phase).optional('clean up after the error'):
                self._after_error()
            raise
        finally:
            _IN_A_LOOP.discard(self._runner)
        self._end(phase, None)
        # `after_run` is next, where a backend may fail as it uploads its files.
        self._arm(self._runner, 'call_hook', functools.partial(self._beside_loop, phase))
        return result

    def _end(self, phase: str, error: BaseException | None) -> None:
        if isinstance(error, TrainingStopped):
            journal_of(self._runner, phase).note_stop(error)
        self._journal(phase).note_end(error)

    def _journal(self, phase: str) -> Journal:
        journal = journal_of(self._runner, phase)
        journal.iteration -= 1  # those that are complete
        return journal


def _phase_of(loop: BaseLoop) -> str:
    if hasattr(loop, 'max_iters'):
        return 'train'
    return 'test' if isinstance(loop, TestLoop) else 'val'
