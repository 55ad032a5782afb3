"""The guarded run of one Runner, which its hooks share."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmoom.data import found_files
from mmoom.data.exclude_list import ExcludeOptions
from mmoom.guarded_run import GuardedRun, Options, Trainer, guards_steps, skip_options
from mmoom.integrations.mmengine.checkpoint import RescueCheckpoints, remember_epoch_start
from mmoom.integrations.mmengine.dashboards import logging_our_scalars
from mmoom.integrations.mmengine.exclusion import report_exclusion
from mmoom.integrations.mmengine.loaders import Loaders
from mmoom.integrations.mmengine.logged_peak import logging_true_peaks
from mmoom.integrations.mmengine.logged_values import LoggedValues
from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.private import resume_request
from mmoom.integrations.mmengine.resume import state as resume_state
from mmoom.integrations.mmengine.resume.start import Start
from mmoom.integrations.mmengine.resume.supervisor import Supervisor
from mmoom.integrations.mmengine.run_length import correct_max_iters
from mmoom.integrations.mmengine.runner import (
    averages_of,
    journal_of,
    peers_of,
    roots_of,
    wrappers_of,
)
from mmoom.integrations.mmengine.saving import Saving
from mmoom.integrations.mmengine.scene import Scene
from mmoom.integrations.mmengine.staged_step import updaters_of
from mmoom.integrations.mmengine.step_guard import StepGuard
from mmoom.integrations.mmengine.unsupported import refuse_unguardable, refuse_unresumable
from mmoom.integrations.mmengine.validation import insure_validations
from mmoom.resume.options import ResumeOptions
from mmoom.rollback.optimizers import SeveralOptimizers
from mmoom.utils.patching import patched

_KEY = 'mmoom'
_WITH_SEVERAL = (
    'with an OptimWrapperDict, all of train_step is kept or undone as one. Its batches are never '
    'split, a high loss alone is no spike, and no step is saved for `mmoom replay`.'
)


def stored_part_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """For `Session.load`. It is empty if the checkpoint has nothing of ours."""
    ours = {key: checkpoint[key] for key in (_KEY, resume_state.KEY) if key in checkpoint}
    return ours and dict(ours, iter=checkpoint.get('meta', {}).get('iter'))


class Session:
    """Lasts from `before_train` until `after_train`, or until an error ends the training."""

    def __init__(
        self, runner: Runner, options: Options, saving: Saving, start: Start | None
    ) -> None:
        """`start` is given if there is a ResumeHook."""
        if start is not None:
            refuse_unresumable(runner)
        if guards_steps(options):
            refuse_unguardable(runner)
        self._runner = runner
        self._guard: StepGuard | None = None
        self._logged = LoggedValues(runner)
        self._excludes = bool(options.get(ExcludeOptions, ExcludeOptions()).exclude)
        with ExitStack() as cleanup:
            self._found = _list_faulty_files(runner, options, start, cleanup)
            self._supervisor = start and Supervisor(runner, options[ResumeOptions], start, cleanup)
            if self._supervisor:
                remove_own = self._supervisor.checkpoints.remove_own
                cleanup.enter_context(patched(saving, 'remove_spare', remove_own))
            self.run = GuardedRun(self._trainer(), options)
            cleanup.callback(self.run.close)
            cleanup.enter_context(logging_our_scalars(runner, self.run, options))
            if self.run.step is not None:
                if self.run.step.context.has_several_optimizers:
                    journal_of(runner).say(_WITH_SEVERAL)
                cleanup.enter_context(logging_true_peaks(runner))
                loaders = Loaders(runner, skip_options(options), cleanup)
                self._guard = StepGuard(runner, self.run.step, loaders, self._logged, self._fail)
                cleanup.callback(self._guard.disarm)
                if not self._supervisor:  # which saves before each validation itself
                    insure_validations(runner, saving, cleanup)
            self._cleanup = cleanup.pop_all()

    def load(self, stored: dict[str, Any]) -> None:
        runner, step = self._runner, self.run.step
        # `load_from` starts at iteration 0, and its state belongs to another run.
        if stored.get('iter') != runner.iter or not (runner.iter or resume_request(runner).is_made):
            stored = {}
        if step is not None and _KEY in stored:
            step.load_state_dict(stored[_KEY])
        if self._excludes and resume_state.KEY not in (stored if self._supervisor else ()):
            correct_max_iters(runner)
        if self._supervisor:
            self._supervisor.take_up(stored.get(resume_state.KEY), self._note_gradients)

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        if self.run.step is not None:
            checkpoint[_KEY] = self.run.step.state_dict()
        if self._supervisor:
            self._supervisor.checkpoints.attach_to(checkpoint)

    def before_epoch(self) -> None:
        if not self._supervisor:  # whose checkpoints resume in the middle of an epoch
            with journal_of(self._runner).optional("note the epoch's start"):
                remember_epoch_start(self._runner)

    def before_step(self, data_batch: Any) -> None:
        journal_of(self._runner)  # brings its iteration up to date
        self.run.before_step()
        if self._guard is not None:
            self._guard.arm(data_batch)

    def finish(self) -> None:
        journal_of(self._runner).iteration = self._runner.iter
        if self._found:
            self._found.conclude()
        self.run.summarise()
        if self._supervisor:
            self._supervisor.checkpoints.remove_own(even_if_last=True)

    def close(self) -> None:
        self._cleanup.close()

    def _fail(self) -> None:
        if self._found:
            self._found.conclude()
        self.run.summarise_alone()
        self.close()

    def _note_gradients(self, are_accumulated: bool) -> None:
        if self.run.step is not None:
            self.run.step.context.note_restored_gradients(are_accumulated)

    def _trainer(self) -> Trainer:
        runner, supervisor = self._runner, self._supervisor
        wrapper = runner.optim_wrapper
        has_several = isinstance(wrapper, OptimWrapperDict)
        return Trainer(
            unwrapped(runner.model),
            runner.model,
            SeveralOptimizers(updaters_of(wrappers_of(runner)))
            if has_several
            else getattr(wrapper, 'optimizer', None),
            journal_of(runner),
            peers_of(runner),
            functools.partial(roots_of, runner),
            bounded_types=(HistoryBuffer,),
            scaler=getattr(wrapper, 'loss_scaler', None),
            averages=averages_of(runner),
            checkpoints=supervisor.checkpoints if supervisor else RescueCheckpoints(runner),
            restart=supervisor.restart_soon if supervisor else None,
            surroundings=None if has_several else Scene(runner),
            logs=self._logged,
            last_iteration=runner.max_iters,
            suits_fit='model' in runner.cfg and not (has_several or runner.cfg.get('strategy')),
        )


def _list_faulty_files(
    runner: Runner, options: Options, start: Start | None, cleanup: ExitStack
) -> found_files.FoundFiles | None:
    """Each process has its own list, so that a restart never reads one that has grown."""
    excluded = report_exclusion(runner, options.get(ExcludeOptions, ExcludeOptions()).exclude)
    if runner.rank:
        return None
    journal, name = journal_of(runner), Path('mmoom', found_files.NAME)
    found = found_files.FoundFiles(journal, Path(runner.log_dir, name), excluded)
    cleanup.enter_context(journal.telling(found.note))
    if start and start.continues:
        found.take_over(Path(runner.work_dir, start.continues, name))
    return found
