"""What all of mmoom's hooks have in common."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmoom.hooks.arguments import chosen_in, joined, overlaid, refuse_unknown
from mmoom.integrations.mmengine.dashboards import Dashboards
from mmoom.integrations.mmengine.ending import Ending, is_nested
from mmoom.integrations.mmengine.flexible_runner import call_before_loading, is_flexible
from mmoom.integrations.mmengine.private import BEFORE_TRAINING
from mmoom.integrations.mmengine.resume.start import Start, prepare_start
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.integrations.mmengine.saving import Saving
from mmoom.integrations.mmengine.session import Session, stored_part_of
from mmoom.integrations.mmengine.unsupported import refuse_other_runners
from mmoom.integrations.mmengine.wrapped_parts import correct_names
from mmoom.resume.options import ResumeOptions
from mmoom.utils.patching import Interception


class BaseHook(Hook):
    """The last of a runner's mmoom hooks leads: it runs one Session with the options of all."""

    # Runs last, so that its wrapper of `train_step` goes around the wrappers of other hooks.
    priority = 'LOWEST'
    gives_way = False  # to another hook that names the same argument
    _named: frozenset[str]

    def __new__(cls, *_: Any, **arguments: Any) -> Any:
        """`__init__` can't tell an argument that is left out from one set to its default."""
        refuse_unknown(cls, arguments)
        hook = super().__new__(cls)
        hook._named = frozenset(arguments)
        return hook

    def __init__(self, *options: Any) -> None:
        self._options = options
        self._session: Session | None = None
        self._saving: Saving | None = None
        self._cleanup = ExitStack()
        self._start: Start | None = None
        self._loaded: dict[str, Any] = {}
        self._has_begun_early = False
        call_before_loading(_is_guarded, _begin_early)

    def before_run(self, runner: Runner) -> None:
        refuse_other_runners(runner)
        has_begun, self._has_begun_early = self._has_begun_early, False
        if has_begun or is_nested(runner):
            return
        self.after_run(runner)  # it isn't called after an error
        if _hooks_of(runner)[-1] is self:
            self._saving = Saving(runner)
            self._cleanup.callback(self._saving.close)
            if runner.rank == 0:
                journal = journal_of(runner, 'val')  # 'train' would build the training loop
                self._cleanup.enter_context(journal.telling(Dashboards(runner, journal).show))
            if ResumeOptions in options_of(runner) and not is_flexible(runner):
                starting = Interception()
                starting.arm(runner, BEFORE_TRAINING, functools.partial(self._prepare, runner))
                self._cleanup.callback(starting.disarm)
            self._cleanup.callback(Ending(runner, self._close_session).close)

    def after_run(self, runner: Runner) -> None:
        if not is_nested(runner):
            self._close_session()
            self._cleanup.close()
            self._saving = None

    def before_train(self, runner: Runner) -> None:
        if self._saving is not None:
            loaded, self._loaded = self._loaded, {}
            self._session = Session(runner, options_of(runner), self._saving, self._start)
            self._session.load(loaded)

    def before_train_epoch(self, runner: Runner) -> None:
        if self._session is not None:
            self._session.before_epoch()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._session is not None:
            self._session.before_step(data_batch)
        if self._saving is not None:
            self._saving.has_unsaved_steps = True

    def after_train(self, runner: Runner) -> None:
        if self._session is not None:
            self._session.finish()
            self._close_session()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._session is not None:
            self._session.add_to(checkpoint)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if _hooks_of(runner)[-1] is self and self._session is None:
            self._loaded = stored_part_of(checkpoint)
            with journal_of(runner, 'val').optional("check the names of the checkpoint's weights"):
                correct_names(runner, checkpoint)

    def _is_first(self, runner: Runner, kind: type) -> bool:
        """Of several hooks of a kind, the first does their work."""
        return next(hook for hook in runner.hooks if isinstance(hook, kind)) is self

    def _prepare(self, runner: Runner, go_on: Callable[[], None]) -> None:
        self._start = prepare_start(runner)
        go_on()

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()


def session_of(runner: Runner) -> Session | None:
    return _hooks_of(runner)[-1]._session


def has_loaded(runner: Runner) -> bool:
    return bool(_hooks_of(runner)[-1]._loaded)


def options_of(runner: Runner) -> dict[type, Any]:
    """Those of all its mmoom hooks, by their type."""
    general: dict[type, dict[str, Any]] = {}
    specific: dict[type, dict[str, Any]] = {}
    for hook in _hooks_of(runner):
        chosen = general if hook.gives_way else specific
        for one in hook._options:
            earlier, later = chosen.get(type(one), {}), chosen_in(one, hook._named)
            chosen[type(one)] = joined(type(hook).__name__, earlier, later)
    return {
        kind: kind(**overlaid(general.get(kind, {}), specific.get(kind, {})))
        for kind in (*general, *specific)
    }


def _is_guarded(runner: Runner) -> bool:
    """It refuses a strategy before that has built the model."""
    if has_hooks := bool(_hooks_of(runner)):
        refuse_other_runners(runner)
    return has_hooks


def _begin_early(runner: Runner, trains: bool) -> None:
    """What a Runner lets the hooks do before it loads a checkpoint."""
    for hook in runner.hooks:  # GuardHook adds to them
        if isinstance(hook, BaseHook):
            hook._has_begun_early = False
            hook.before_run(runner)
            hook._has_begun_early = True
    if trains and ResumeOptions in options_of(runner):
        _hooks_of(runner)[-1]._start = prepare_start(runner)


def _hooks_of(runner: Runner) -> list[BaseHook]:
    return [hook for hook in runner.hooks if isinstance(hook, BaseHook)]
