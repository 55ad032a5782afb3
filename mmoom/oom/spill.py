"""Where the driver spills to host memory: an exact plan comes first, and then the spill.

A spill is slow, but changes nothing. So it counts as a failed allocation only while a plan that
gives the same bits is left to try, and never leads to a split, a skip or a stop.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import ContextManager

from mmoom.memory.spill import SpillGauge, can_spill
from mmoom.oom.planner import Search
from mmoom.step.context import RunContext
from mmoom.step.monitor import Check, Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Fault, Outcome, Recipe, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.units import format_bytes


class SpillPolicy(Policy, Monitor):
    """It goes around OOMPolicy, which lets it `choose` the plans. Elsewhere it does nothing."""

    def __init__(self, context: RunContext) -> None:
        self._journal = context.journal
        self._gauge = SpillGauge(context.device) if can_spill(context.device) else None
        self._step: Transaction | None = None
        self._refuses = self._has_just_refused = self._has_warned = False
        self._spilled = 0
        # All ranks agree on these.
        self._has_refused = False
        self._fell_back_in: Search | None = None

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        self._step, self._refuses, self._spilled = step, self._fell_back_in is None, 0
        try:
            outcome = inner(recipe)
        finally:
            self._step = None
        if outcome.done and self._spilled and not self._has_warned:
            self._has_warned = True
            message = (
                f'iteration {self._journal.iteration} needed {format_bytes(self._spilled)} more '
                'than the GPU has, and no exact rescue avoids that. The driver kept the rest in '
                'host memory, which is slow but gives the same weights. A smaller batch, or '
                'mixed precision, would be faster.'
            )
            self._journal.record('oom', 'spill', message, exact=True, bytes=self._spilled)
        return outcome

    def choose(self, search: Search) -> bool:
        """As `search.choose`. After a refused spill, the stock step comes before inexact plans."""
        if self._gauge is None:
            return search.choose()
        faults = search.surprise.faults if search.surprise else ()
        self._has_refused |= any(fault.where == 'spill' for fault in faults)
        has_plan = search.choose()
        exact = [level for level, plan in enumerate(search.plans) if plan.is_bit_exact]
        is_leaving_them = search.known in exact and not (has_plan and search.level in exact)
        if self._has_refused and is_leaving_them and search is not self._fell_back_in:
            if exact[-1] not in search.failed:
                search.level = exact[-1]
            else:  # it failed for another reason, such as WSL's limit on pinned memory
                search.level, self._fell_back_in = 0, search
            has_plan = True
        self._refuses = self._fell_back_in is None and search.level < exact[-1]
        return has_plan

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor | None:
        return self if self._gauge and self._step and not recipe.is_internal else None

    def around_passes(self) -> ContextManager[None]:
        assert self._gauge is not None
        with self._journal.optional('read memory use'):
            self._gauge.begin(may_empty_cache=self._refuses or self._has_just_refused)
        self._has_just_refused = False
        return nullcontext()

    def after_backward(self) -> Check:
        assert self._gauge is not None and self._step is not None
        fault = None
        with self._journal.optional('read memory use'):
            self._spilled = self._gauge.spilled()
            if self._spilled and self._refuses and self._step.rollback.would_be_whole():
                text = f'The driver moved {format_bytes(self._spilled)} to host memory.'
                fault, self._has_just_refused = Fault(Status.OUT_OF_MEMORY, 'spill', (), text), True
        return Check([], lambda _: fault)
