"""One step, which is either committed whole or rolled back."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Sequence

import torch

from mmoom.step.attempt import Attempt
from mmoom.step.context import RunContext
from mmoom.step.policy import Monitor, Policy
from mmoom.step.recipe import Outcome, Recipe, Status
from mmoom.step.samples import Sample
from mmoom.step.snapshots import BatchCopy, Gradients
from mmoom.step.work import Work
from mmoom.utils.forward_state import Attributes, AttributesAndLists, RandomState


class Transaction:
    def __init__(self, context: RunContext, work: Work, policies: Sequence[Policy]) -> None:
        self.context, self.work, self._policies = context, work, policies
        context.buffers.save()
        self.gradients = Gradients(
            context.parameters(), context.window_has_gradients, context.copies_gradients_to_host
        )
        context.copies_gradients_to_host |= self.gradients.are_on_host
        # The first step shows whether this model writes into its images.
        self.batch_copy = BatchCopy(work.batch.data, with_large=context.changes_images is not False)
        self._helpers = AttributesAndLists(work.helpers)
        self._rng_before = self._rng_state()
        self._rng_after: list[RandomState | Attributes] = []

    def attempt(self, recipe: Recipe) -> Outcome:
        """Afterwards the step is either done, or as it was at the start."""
        context, outcome = self.context, Attempt(self, recipe, self._monitors(recipe)).run()
        context.changes_images = context.changes_images or self.batch_copy.large_was_changed
        if outcome.done:
            context.window_has_gradients = not outcome.updated
            context.window_status = Status.HEALTHY if outcome.updated else outcome.status
        else:
            self._roll_back()
        return outcome

    def samples(self) -> list[Sample]:
        found = []
        with self.context.journal.optional("describe a batch's samples"):
            found = self.work.batch.samples()
        for sample in found:
            sample.rank = self.context.peers.rank
        return found

    def advance_rng(self) -> None:
        """Set the RNG state to that after the failed attempt, so the next batch gets new draws."""
        for state in self._rng_after:
            state.restore()

    def skip(self) -> Any:
        """Go on without this batch. If an update is due, the window's other batches make it."""
        context = self.context
        # With no gradients, an update would make GradScaler raise, or apply momentum and decay.
        if self.work.closes_window and context.window_has_gradients:
            self.gradients.release()
            context.replicas.reduce_kept_gradients()
            with ExitStack() as stack:
                for monitor in self._monitors(Recipe()):
                    stack.enter_context(monitor.around_passes())
                    stack.enter_context(monitor.around_update())
                self.work.update(is_healthy=context.window_status is Status.HEALTHY)
            context.window_has_gradients, context.window_status = False, Status.HEALTHY
        return self.work.skip()

    def _monitors(self, recipe: Recipe) -> list[Monitor]:
        return [policy.monitor(self, recipe) for policy in self._policies]

    def _rng_state(self) -> list[RandomState | Attributes]:
        return [RandomState(self.context.device), Attributes(self.work.resizers)]

    def _roll_back(self) -> None:
        self._rng_after = self._rng_after or self._rng_state()
        self.work.forget()
        with self.context.replicas.rolling_back():
            self.gradients.restore()
            self.context.buffers.restore()
        self.batch_copy.restore()
        for state in (*self._rng_before, self._helpers):
            state.restore()
        torch.clear_autocast_cache()  # its cast weights belong to the abandoned graph
