"""Follow a Runner's loops, to know at each moment where a resumed run would have to go on."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Callable, Protocol

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmoom.utils.patching import patched, wrapped_method

STEP, EPOCH, VALIDATION = 'after_train_iter', 'after_train_epoch', 'after_val_epoch'


@dataclass
class Place:
    """iteration, batches: the steps that are done, in the run and in this epoch.

    reached: the hooks' stage that ended the last step, epoch or validation.
    """

    iteration: int
    epoch: int
    batches: int = 0
    reached: str = STEP


class Follower(Protocol):
    def reach(self, place: str) -> None: ...

    def start_epoch(self, call_hooks: Callable[[], None]) -> None: ...

    def run_step(self, run_iter: Callable[[], Any]) -> Any: ...

    def run_validation(self, run: Callable[[], Any]) -> Any: ...


class Progress:
    """`stage` is that of the hooks that the loop is calling, and `arguments` are theirs."""

    def __init__(self, runner: Runner, follower: Follower, cleanup: ExitStack) -> None:
        self.place = Place(runner.iter, runner.epoch)
        self.stage: str | None = None
        self.arguments: dict[str, Any] = {}
        self.is_stepping = self.is_validating = False
        self.by_epoch = isinstance(runner.train_loop, EpochBasedTrainLoop)
        self._runner, self.follower = runner, follower
        cleanup.enter_context(wrapped_method(runner, 'call_hook', self._call_hook))
        cleanup.enter_context(wrapped_method(runner.train_loop, 'run_iter', self._run_iter))
        if runner.val_loop is not None:
            cleanup.enter_context(wrapped_method(runner.val_loop, 'run', self._validate))

    @property
    def is_between_steps(self) -> bool:
        """Then it is the loop itself that asks the loader for a batch."""
        return self.stage is None and not (self.is_stepping or self.is_validating)

    @property
    def is_storable(self) -> bool:
        """In a validation the weights may be the EMA's. A step is stored as not yet begun."""
        is_in_validation = self.is_validating and self.place.reached != VALIDATION
        return not is_in_validation and self.stage != 'before_train_epoch'

    def _call_hook(self, call_hook: Callable[..., None], fn_name: str, **arguments: Any) -> None:
        if self.stage is not None:  # from within a hook, as for `before_save_checkpoint`
            self.follower.reach(f'{fn_name} within {self.stage}')
            return call_hook(fn_name, **arguments)
        place = self.place
        if fn_name == 'before_train_epoch':
            self.place = Place(self._runner.iter, self._runner.epoch)
        elif fn_name == STEP:
            self.place = Place(self._runner.iter + 1, place.epoch, place.batches + 1)
            self.is_stepping = False
        elif fn_name == EPOCH or (fn_name == VALIDATION and self.is_validating):
            place.reached = fn_name
        self.follower.reach(fn_name)
        with patched(self, 'stage', fn_name), patched(self, 'arguments', arguments):
            if fn_name == 'before_train_epoch':
                self.follower.start_epoch(lambda: call_hook(fn_name, **arguments))
            else:
                call_hook(fn_name, **arguments)
        self.follower.reach(f'after {fn_name}')

    def _run_iter(self, run_iter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_stepping = True
        return self.follower.run_step(lambda: run_iter(*args, **kwargs))

    def _validate(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_between_steps:  # a hook's own validation is a part of that hook
            return run(*args, **kwargs)

        def validate() -> Any:
            with patched(self, 'is_validating', True):
                return run(*args, **kwargs)

        return self.follower.run_validation(validate)
