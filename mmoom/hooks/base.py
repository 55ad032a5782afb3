"""What the hooks that guard a step have in common."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.checkpoint import remember_epoch_start
from mmoom.integrations.mmengine.ending import Ending, is_nested
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.integrations.mmengine.saving import Saving
from mmoom.integrations.mmengine.session import Session
from mmoom.integrations.mmengine.unsupported import refuse_other_runners
from mmoom.integrations.mmengine.validation import insure_validations

_CHECKPOINT_KEY = 'mmoom'


class GuardHook(Hook):
    """A runner's first GuardHook runs the guarded step, with the options of them all."""

    # Runs last, so that its wrapper of `train_step` goes around the wrappers of other hooks.
    priority = 'LOWEST'

    def __init__(self, *options: Any) -> None:
        self._options = options
        self._session: Session | None = None
        self._saving: Saving | None = None
        self._cleanup = ExitStack()
        self._loaded: tuple[int, dict[str, Any]] | None = None

    def before_run(self, runner: Runner) -> None:
        refuse_other_runners(runner)
        if is_nested(runner):
            return
        self.after_run(runner)  # it isn't called after an error
        if _guards_of(runner)[0] is self:
            self._saving = Saving(runner)
            self._cleanup.callback(self._saving.close)
            self._cleanup.callback(Ending(runner, self._close_session).close)

    def after_run(self, runner: Runner) -> None:
        if not is_nested(runner):
            self._close_session()
            self._cleanup.close()
            self._saving = None

    def before_train(self, runner: Runner) -> None:
        if _guards_of(runner)[0] is not self:
            return
        self._session = Session(runner, list(options_of(runner).values()))
        if self._saving is not None:
            insure_validations(runner, self._saving, self._cleanup)
        # `load_from` starts at iteration 0, and its counters belong to another run.
        if self._loaded is not None and self._loaded[0] == runner.iter:
            self._session.step.load_state_dict(self._loaded[1])

    def before_train_epoch(self, runner: Runner) -> None:
        if self._session is not None:
            remember_epoch_start(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._session is not None:
            self._session.arm(data_batch)
        if self._saving is not None:
            self._saving.has_unsaved_steps = True

    def after_train(self, runner: Runner) -> None:
        if self._session is not None:
            journal_of(runner).iteration = runner.iter
            self._session.step.summarise()
            self._close_session()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._session is not None:
            checkpoint[_CHECKPOINT_KEY] = self._session.step.state_dict()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if _CHECKPOINT_KEY in checkpoint:
            self._loaded = checkpoint.get('meta', {}).get('iter'), checkpoint[_CHECKPOINT_KEY]

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()


def options_of(runner: Runner) -> dict[type, Any]:
    """Those of all its GuardHooks, by their type."""
    options: dict[type, Any] = {}
    for hook in _guards_of(runner):
        if any(options.setdefault(type(one), one) != one for one in hook._options):
            raise TrainingStopped(
                f'{type(hook).__name__} is in the config twice, with different arguments. Keep one.'
            )
    return options


def _guards_of(runner: Runner) -> list[GuardHook]:
    return [hook for hook in runner.hooks if isinstance(hook, GuardHook)]
