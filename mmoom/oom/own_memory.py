"""Free mmoom's own memory first. This policy is on even without AutoBatchHook."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import ContextManager

from mmoom.batch.base import Part
from mmoom.memory.allocation_errors import deserves_a_second_try, is_out_of_memory, with_second_try
from mmoom.memory.budget import Budget
from mmoom.memory.cuda import release_cached_memory
from mmoom.oom.messages import OOMMessages, Shortage
from mmoom.oom.monitor import needs_another_plan, samples_behind
from mmoom.step.context import RunContext
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Fault, Outcome, Recipe, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.patching import patched
from mmoom.utils.tensors import bytes_of

_LIBRARY_RETRIES = 2  # forward's thread and backward's each create their own handles


class OwnMemoryPolicy(Policy, Monitor):
    """Keeps our copy of the gradients on the host for as long as the device is short of memory.

    A library that couldn't start on a GPU with room is tried again, with no other rescue.
    """

    def __init__(self, context: RunContext, budget: Budget) -> None:
        self._context = context
        self._budget = budget
        self._has_just_run_out = self._copy_is_on_device = self._may_retry_library = False

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        context, inner = self._context, functools.partial(self._retrying_a_library, step, inner)
        outcome = inner(recipe)
        updates = step.rollback.updates
        if outcome.status is Status.OUT_OF_MEMORY:
            context.state.copies_gradients_to_host = True
            if moved := context.peers.highest(with_second_try(step.rollback.move_to_host))[0]:
                failed, outcome = outcome, inner(recipe)
                if not needs_another_plan(outcome):
                    self._record(step, failed, moved)
        elif (
            context.state.copies_gradients_to_host
            and outcome.done
            and (updates or not outcome.updated)
        ):
            # Room for two copies, since the next step's new gradients may not be in the cache yet.
            needed = 2 * bytes_of([holder.grad for holder in context.gradient_holders()])
            needed += 2 * updates.size if updates else 0
            context.state.copies_gradients_to_host = self._budget.unreserved() <= needed
        return outcome

    def _retrying_a_library(self, step: Transaction, inner: Attempter, recipe: Recipe) -> Outcome:
        failed = None
        for is_last in [False] * _LIBRARY_RETRIES + [True]:
            with patched(self, '_may_retry_library', not is_last):
                outcome = inner(recipe)
            if not any(fault.where == 'library' for fault in outcome.culprits):
                break
            failed = outcome
        if failed and not needs_another_plan(outcome):
            message = (
                f'in iteration {self._context.journal.iteration} a CUDA library could not start, '
                'as happens on a full GPU. It started on another try, after the cache was emptied.'
            )
            details = Shortage(failed.culprits).details()
            is_exact = _is_exact(step, recipe)
            self._context.journal.record('oom', 'collect', message, exact=is_exact, **details)
        return outcome

    def _record(self, step: Transaction, failed: Outcome, moved: int) -> None:
        context, recipe = self._context, failed.recipe
        shortage = Shortage(failed.culprits, samples_behind(step, failed))
        messages = OOMMessages(context.journal, context.model, context.peers.size)
        what = 'weights' if context.has_several_optimizers else 'gradients'
        messages.moved_copy(what, shortage, moved, _is_exact(step, recipe))

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        self._copy_is_on_device = step.rollback.has_copies_on_device
        return self

    def around_passes(self) -> ContextManager[None]:
        # Not at the rollback: a run that stops is explained by how full the card was.
        if self._has_just_run_out:
            self._has_just_run_out = False
            release_cached_memory()
        return nullcontext()

    def on_error(self, error: Exception) -> Fault | None:
        if self._may_retry_library and deserves_a_second_try(error) and not is_out_of_memory(error):
            self._has_just_run_out = True
            return Fault(Status.OUT_OF_MEMORY, 'library')
        self._has_just_run_out = ran_out = is_out_of_memory(error)
        return Fault(Status.OUT_OF_MEMORY) if ran_out and self._copy_is_on_device else None


def _is_exact(step: Transaction, recipe: Recipe) -> bool:
    """All ranks ask together."""
    return not step.traces() and list(recipe.parts) == [Part()] and not recipe.full_precision
