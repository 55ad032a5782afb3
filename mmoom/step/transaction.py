"""One step, which is either committed whole or rolled back."""

from __future__ import annotations

import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, Optional, Sequence

from mmoom.batch.base import Batch
from mmoom.batch.samples import Sample
from mmoom.memory.allocation_errors import with_second_try
from mmoom.rollback.step_state import Rollback
from mmoom.step.attempt import Attempt
from mmoom.step.context import RunContext
from mmoom.step.gradient_norm import GradientNorm
from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Outcome, Recipe, Status
from mmoom.step.staged_attempt import StagedAttempt
from mmoom.step.work import Work
from mmoom.utils.autograd import flush_failed_backward
from mmoom.utils.patching import entered

Watcher = Callable[['Transaction', Recipe], Optional[Monitor]]


class Transaction:
    """`failure` is the last attempt to train that failed, unless a policy has cleared it."""

    def __init__(self, context: RunContext, work: Work, watchers: Sequence[Watcher]) -> None:
        """Each of `watchers` is asked for a monitor in every attempt."""
        self.context, self.work, self._watchers = context, work, watchers
        self.rollback = with_second_try(self._save)
        self.has_failed = self.has_raised = self.has_updated = self._advances_rng = False
        self.attempts, self.committed_seconds = 0, 0.0
        self.failure: Outcome | None = None
        self._after_update: list[Callable[[], None]] = []

    def attempt(self, recipe: Recipe) -> Outcome:
        """Afterwards the step is either done, or as it was at the start, also after an error."""
        context = self.context
        kind = StagedAttempt if context.has_several_optimizers else Attempt
        attempt = kind(context, self.rollback, recipe, self._monitors(recipe))
        start = time.perf_counter()
        try:
            outcome = attempt.run(self.work.run, self.work.closes_window)
        except BaseException:
            self._abandon(attempt)
            raise
        self.has_updated |= outcome.updated
        self.attempts += 1
        if outcome.done:
            self.committed_seconds = time.perf_counter() - start
            context.state.note_commit(outcome.updated)
            context.last_step_raised = False
            context.window_has_gradients, context.window_status = attempt.window()
            if outcome.updated and self.work.updates_later:
                self.work.pending_update = self._updating()
        else:
            if outcome.status and not recipe.is_internal:
                self.failure = outcome
            self._roll_back(has_failed=outcome.status is not Status.HEALTHY)
        return outcome

    def use(self, batch: Batch) -> None:
        """Later attempts get this batch, as if the loader had given it."""
        self.work.batch = batch
        self.start_anew()

    def start_anew(self) -> None:
        """Later attempts are rolled back to the present state."""
        traces = self.rollback.traces
        self.rollback.release()
        self.rollback = with_second_try(self._save)
        self.rollback.traces.update(traces)

    def traces(self) -> list[str]:
        """What failed attempts may have changed for good, on any rank. All ranks ask together."""
        everyones = self.context.peers.gather(list(self.rollback.traces))
        return list(dict.fromkeys(name for names in everyones for name in names))

    def samples(self) -> list[Sample]:
        found = []
        with self.context.journal.optional("describe a batch's samples"):
            found = with_second_try(self.work.batch.samples)
        for sample in found:
            sample.rank = self.context.peers.rank
        return found

    def record_skip(self, kind: str, message: str, may_be_chance: bool, **details: Any) -> None:
        """If the fault `may_be_chance`, restoring the RNG state could repeat it for ever."""
        self._advances_rng = may_be_chance
        if may_be_chance and self.rollback.drew_random_numbers:
            message += ' In case a random number was the cause, the next batch gets new ones.'
            details['exact'] = False
        self.context.journal.record(kind, 'skip', message, **details)

    def skip(self) -> Any:
        """Go on without this batch. If an update is due, the window's other batches make it."""
        context = self.context
        if self._advances_rng:
            self.rollback.advance_rng()
        # With no gradients, an update would make GradScaler raise, or apply momentum and decay.
        if self.work.closes_window and context.window_has_gradients:
            self.rollback.release()
            if self.work.updates_later:
                context.replicas.reduce_kept_gradients()
                self.work.pending_update = self._updating()
            else:
                self.update(is_logged=context.window_status is Status.HEALTHY)
            context.begin_window()
        return self.work.skip()

    def update(self, is_logged: bool) -> None:
        """Apply the gradients that the parameters hold, outside any attempt."""
        self.context.replicas.reduce_kept_gradients()
        with self._updating():
            self.work.update(is_logged)

    def after_update(self, call: Callable[[], None]) -> None:
        """Call it now, or after an update that the trainer has yet to make."""
        if self.work.pending_update is None:
            call()
        else:
            self._after_update.append(call)

    @contextmanager
    def _updating(self) -> Iterator[None]:
        monitors = self._monitors(Recipe())
        passes = entered(one.around_passes() for one in monitors)
        with passes, entered(one.around_update() for one in monitors):
            yield
        for call in self._after_update:
            call()

    def _save(self) -> Rollback:
        context, work = self.context, self.work
        has_gradients, unreduced = context.window_has_gradients, context.replicas.all_unreduced()
        return Rollback(context.state, work.batch.data, work.beside, has_gradients, unreduced)

    def _monitors(self, recipe: Recipe) -> list[Monitor]:
        self.gradient_norm = GradientNorm(self.context)
        monitors = [one for watcher in self._watchers if (one := watcher(self, recipe))]
        return [*monitors, *recipe.monitors]

    def _roll_back(self, has_failed: bool) -> None:
        self.has_failed |= has_failed
        self.work.forget()
        with self.context.replicas.rolling_back():
            with_second_try(lambda: self.rollback.restore(has_failed))

    def _abandon(self, attempt: Attempt) -> None:
        """An error or Ctrl-C is on its way to the user, whose loop may catch it and go on."""
        context, self.has_raised = self.context, True
        if attempt.has_updated:
            self.has_updated = True
            context.begin_window()
        elif attempt.is_settled or context.peers.size == 1:  # or a collective may be pending
            with suppress(Exception):  # the device may be ruined
                flush_failed_backward(context.device)
                self._roll_back(has_failed=True)
                if context.last_step_raised:  # a random number may be the cause
                    self.rollback.advance_rng()
        context.last_step_raised = True
