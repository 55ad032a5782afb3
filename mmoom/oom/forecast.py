"""Say which plan a batch is expected to need, from earlier batches and from estimates."""

from __future__ import annotations

from typing import Sequence

from mmoom.batch.base import Batch
from mmoom.oom.beyond_chunks import BeyondChunks
from mmoom.oom.exact_plans import ExactPlans
from mmoom.oom.plan import Plan
from mmoom.oom.plan_cache import Load, PlanCache, pixels_of
from mmoom.oom.planner import Search, first_fitting, level_of, opening_levels
from mmoom.oom.rescues.offload import Offloader
from mmoom.step.context import RunContext
from mmoom.step.recipe import Fault, Outcome, Recipe
from mmoom.step.transaction import Transaction

_FIRST_STEPS = 8  # only their sizes are noted, since reading a batch's size takes a while


class Forecast:
    """Each rank remembers its own batches. The levels that it returns are agreed among them."""

    def __init__(
        self, context: RunContext, exact: ExactPlans, offloader: Offloader, may_split: bool
    ) -> None:
        self.cache = PlanCache()
        self._context, self._peers = context, context.peers
        self._exact, self._offloader, self._may_split = exact, offloader, may_split
        self._fitted: list[Load] = []  # with the stock step, before memory first ran out

    def note_stock_step(self, batch: Batch) -> None:
        if len(self._fitted) < _FIRST_STEPS:
            with self._context.journal.optional("note a batch's size"):
                self._fitted.append(Load.of(batch.loads()))

    def note_failure(self, search: Search, failed: Outcome) -> None:
        if self._own_fault(failed) and self._has_fitted(search.load):  # there is less room now
            self._fitted.clear()

    def has_lasted(self, search: Search, failed: Outcome) -> bool:
        """Has a similar batch of this rank needed more than this plan too?"""
        return bool(self._own_fault(failed)) and search.plan < self.cache.similar_need(search.load)

    def open(self, step: Transaction, recipe: Recipe, kept: Sequence[int] | None) -> Search:
        loads = step.work.batch.loads()
        loads = loads if kept is None else [loads[sample] for sample in kept]
        loads = [(pixels << recipe.full_precision, count) for pixels, count in loads]
        load, pixels = Load.of(loads), pixels_of(loads)
        size = step.work.batch.size if kept is None else len(kept)
        own_need = self._needed(load, pixels, size)
        size, opening = self._agree_on_opening(load, pixels, size, own_need)
        return Search(load, pixels, own_need, size, self.candidates(size), opening)

    def candidates(self, size: int) -> list[Plan]:
        return self._exact.candidates(size if self._may_split else 1)

    def expected_after(self, failed: Outcome, search: Search) -> int:
        expected = 0
        if fault := self._own_fault(failed):
            with self._context.journal.optional('estimate which plan fits'):
                self._exact.note_failure(search.plan, search.pixels, fault.reading)
                fits = self._exact.fitting(search.plans, search.pixels)
                start = search.past_chunks if self._is_beyond_chunks(failed) else search.level + 1
                expected = first_fitting(search.plans, fits, start)
        return self._peers.highest(expected)[0]

    def remember(self, search: Search) -> None:
        plan = search.plan
        self._exact.note_success(plan, search.pixels)
        if self._exact.plans is not None:
            is_own = search.surprise and self._own_fault(search.surprise)
            self.cache.record(search.load, plan if is_own else min(plan, search.own_need))

    def _needed(self, load: Load, pixels: int, size: int) -> Plan:
        """A new size of batch starts from its estimate, but only a failure can cost exactness."""
        needed = self.cache.needed(load)
        if load in self.cache.entries or self._has_fitted(load):
            return needed
        plans = self.candidates(size)
        return max(needed, plans[first_fitting(plans, self._exact.fitting(plans, pixels))])

    def _has_fitted(self, load: Load) -> bool:
        """Counts of instances vary from batch to batch, and only a crowd takes much memory."""
        return any(map(load._replace(instances=load.instances - 1).within, self._fitted))

    def _agree_on_opening(
        self, load: Load, pixels: int, size: int, need: Plan
    ) -> tuple[int, list[int]]:
        """The smallest batch of any rank, and the levels to start with."""
        plans = self.candidates(size)
        lightest = known = level_of(need, plans)
        if is_due := self.cache.is_due(load):
            lightest = first_fitting(
                plans, self._exact.fitting(plans, pixels, trusts_failures=False)
            )
        known, any_is_due, lightest, negated_size = self._peers.highest(
            known, is_due, lightest * is_due, -size
        )
        plans = self.candidates(-negated_size)
        known = min(known, len(plans) - 1)
        return -negated_size, opening_levels(plans, known, lightest if any_is_due else known)

    def _is_beyond_chunks(self, failed: Outcome) -> bool:
        watches = [one for one in failed.recipe.monitors if isinstance(one, BeyondChunks)]
        saved = 2 * sum(self._exact.activations.values())  # pinned blocks may be twice their size
        return any(one.is_shown for one in watches) and (0 < saved <= self._offloader.host_room())

    def _own_fault(self, outcome: Outcome) -> Fault | None:
        return next((one for one in outcome.culprits if one.rank == self._peers.rank), None)
