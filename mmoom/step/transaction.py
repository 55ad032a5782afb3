"""One step, which either commits whole or leaves no trace."""

from __future__ import annotations

from typing import Any

import torch

from mmoom.memory.cuda import release_cached_memory
from mmoom.step.attempt import Attempt
from mmoom.step.context import RunContext
from mmoom.step.recipe import Outcome, Recipe, Status
from mmoom.step.samples import Sample
from mmoom.step.snapshots import BatchCopy, Gradients
from mmoom.step.work import Work
from mmoom.utils.forward_state import Attributes, AttributesAndLists, RandomState
from mmoom.utils.tensors import bytes_of


class Transaction:
    def __init__(self, context: RunContext, work: Work) -> None:
        self.work = work
        self._context = context
        context.buffers.save()
        self._gradients = self._save_gradients()
        self.bytes_moved_to_host = 0
        self._has_just_run_out = False
        # The first step shows whether this model writes into its images.
        self._batch = BatchCopy(work.batch.data, with_large=context.changes_images is not False)
        self._helpers = AttributesAndLists(work.helpers)
        self._rng_before = self._rng_state()
        self._rng_after: list[RandomState | Attributes] = []

    def attempt(self, recipe: Recipe) -> Outcome:
        """Afterwards the step is either done, or as it was at the start."""
        context = self._context
        if self._has_just_run_out:
            release_cached_memory()
        outcome = Attempt(context, self.work, recipe, self._gradients, self._batch).run()
        context.changes_images = context.changes_images or self._batch.large_was_changed
        if outcome.done:
            context.window_has_gradients = not outcome.updated
            context.window_overflowed = bool(outcome.status) and not outcome.updated
        else:
            self._roll_back()
        self._has_just_run_out = outcome.status is Status.OUT_OF_MEMORY
        if self._has_just_run_out:  # our own copy must not cost the user a plan
            context.copies_gradients_to_host = True
            self.bytes_moved_to_host += self._gradients.move_to_host()
        return outcome

    def attempt_making_room(self, recipe: Recipe) -> Outcome:
        """Without AutoBatchHook, an attempt runs out of memory only if our copy may be why."""
        outcome = self.attempt(recipe)
        return self.attempt(recipe) if outcome.status is Status.OUT_OF_MEMORY else outcome

    def samples(self) -> list[Sample]:
        found = []
        with self._context.journal.optional("describe a batch's samples"):
            found = self.work.batch.samples()
        for sample in found:
            sample.rank = self._context.peers.rank
        return found

    def advance_rng(self) -> None:
        """Let the random draws of the failed attempt stay drawn."""
        for state in self._rng_after:
            state.restore()

    def abandon(self) -> Any:
        """Go on without this batch. Earlier ones still make their update on schedule."""
        context = self._context
        # A step with no gradients would trip GradScaler, or apply momentum and decay.
        if self.work.closes_window and context.window_has_gradients:
            self._gradients.release()
            context.replicas.reduce_kept_gradients()
            with context.budget.enforced(), context.around_update():
                self.work.update(context.window_overflowed)
            context.window_has_gradients = context.window_overflowed = False
        return self.work.skip()

    def _save_gradients(self) -> Gradients:
        """Copying on the device is quicker, so the copy returns there once there is room."""
        context = self._context
        parameters, accumulating = context.parameters(), context.window_has_gradients
        if accumulating and context.copies_gradients_to_host:
            # Twice, since the step's own new gradients may not be in the cache yet.
            needed = 2 * bytes_of([parameter.grad for parameter in parameters])
            context.copies_gradients_to_host = context.budget.unreserved() <= needed
        gradients = Gradients(parameters, accumulating, on_host=context.copies_gradients_to_host)
        context.copies_gradients_to_host |= gradients.are_on_host
        return gradients

    def _rng_state(self) -> list[RandomState | Attributes]:
        return [RandomState(self._context.device), Attributes(self.work.resizers)]

    def _roll_back(self) -> None:
        self._rng_after = self._rng_after or self._rng_state()
        self.work.forget()
        with self._context.replicas.rolling_back():
            self._gradients.restore()
            self._context.buffers.restore()
        self._batch.restore()
        for state in (*self._rng_before, self._helpers):
            state.restore()
        torch.clear_autocast_cache()  # its casts belong to the abandoned graph
