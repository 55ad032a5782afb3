"""What all of mmoom's hooks have in common."""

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

_CHECKPOINT_KEY = 'mmoom'


class BaseHook(Hook):
    """The last of a runner's mmoom hooks leads: it runs one Session with the options of all."""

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
        if _hooks_of(runner)[-1] is self:
            self._saving = Saving(runner)
            self._cleanup.callback(self._saving.close)
            self._cleanup.callback(Ending(runner, self._close_session).close)

    def after_run(self, runner: Runner) -> None:
        if not is_nested(runner):
            self._close_session()
            self._cleanup.close()
            self._saving = None

    def before_train(self, runner: Runner) -> None:
        if self._saving is None:
            return
        self._session = Session(runner, options_of(runner), self._saving)
        step = self._session.run.step
        # `load_from` starts at iteration 0, and its counters belong to another run.
        if step is not None and self._loaded is not None and self._loaded[0] == runner.iter:
            step.load_state_dict(self._loaded[1])

    def before_train_epoch(self, runner: Runner) -> None:
        if self._session is not None:
            with journal_of(runner).optional("note the epoch's start"):
                remember_epoch_start(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._session is not None:
            self._session.before_step(data_batch)
        if self._saving is not None:
            self._saving.has_unsaved_steps = True

    def after_train(self, runner: Runner) -> None:
        if self._session is not None:
            journal_of(runner).iteration = runner.iter
            self._session.run.summarise()
            self._close_session()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._session is not None and self._session.run.step is not None:
            checkpoint[_CHECKPOINT_KEY] = self._session.run.step.state_dict()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if _CHECKPOINT_KEY in checkpoint:
            self._loaded = checkpoint.get('meta', {}).get('iter'), checkpoint[_CHECKPOINT_KEY]

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()


def session_of(runner: Runner) -> Session | None:
    return _hooks_of(runner)[-1]._session


def options_of(runner: Runner) -> dict[type, Any]:
    """Those of all its mmoom hooks, by their type."""
    options: dict[type, Any] = {}
    for hook in _hooks_of(runner):
        if any(options.setdefault(type(one), one) != one for one in hook._options):
            raise TrainingStopped(
                f'{type(hook).__name__} is in the config twice, with different arguments. Keep one.'
            )
    return options


def _hooks_of(runner: Runner) -> list[BaseHook]:
    return [hook for hook in runner.hooks if isinstance(hook, BaseHook)]
