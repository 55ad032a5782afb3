"""Run a batch in parts, in the cheapest way that keeps its update."""

from __future__ import annotations

import functools
import logging
from dataclasses import replace
from typing import Sequence

from mmoom.oom.monitor import needs_another_plan
from mmoom.oom.rescues.comparisons import compares_samples, stop_message
from mmoom.oom.rescues.kept_gradients import KeptGradients
from mmoom.oom.rescues.loss_weights import Factors, Normalisers, NothingToCount
from mmoom.oom.rescues.shared_normaliser import (
    NOT_SHARED,
    OUT_OF_RANGE,
    Findings,
    Provisional,
    examine,
)
from mmoom.oom.rescues.split import Measurer
from mmoom.step.context import RunContext
from mmoom.step.policy import Attempter
from mmoom.step.recipe import Fault, Outcome, Recipe
from mmoom.step.transaction import Transaction

_SPLITS_PER_TEST = 64  # a later phase may add a term to the loss


class Splitter:
    """Each choice here follows from what the ranks have agreed, so all run the same passes."""

    def __init__(self, context: RunContext, measurer: Measurer) -> None:
        self._context, self._measurer = context, measurer
        self._findings = Findings()
        self._splits = 0
        self._has_compared = False
        # The splits that are counted first, after the loss has changed its form. Each time doubles.
        self._pause, self._next_pause = 0, 1

    @property
    def shares_a_normaliser(self) -> bool:
        """A test has shown that the parts' losses add up to the batch's, and it still holds."""
        return bool(self._findings.shared_by) and not self._pause

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        if self._splits % _SPLITS_PER_TEST == 0:
            self._findings = examine(step, recipe, self._normalisers, self._rows(recipe))
            self._has_compared = False
        self._splits += 1
        recipe = replace(
            recipe, monitors=(*recipe.monitors, KeptGradients(self._context.optimizer))
        )
        self._pause = max(self._pause - 1, 0)
        if self.shares_a_normaliser and Provisional.suits(step, recipe):
            provisional = Provisional(step, self._normalisers, self._findings.shared_by)
            outcome = inner(provisional.applied_to(recipe))
            # Any other fault is met again with the true count, and so is judged as it always is.
            is_own = _has(outcome, NOT_SHARED) or _has(outcome, OUT_OF_RANGE)
            if outcome.done or (needs_another_plan(outcome) and not is_own):
                return outcome
            if _has(outcome, NOT_SHARED):
                message = f'{NOT_SHARED.text} any more, so the split counts first.'
                self._context.journal.say(message, logging.DEBUG)
                self._pause = self._next_pause
                self._next_pause = min(2 * self._pause, _SPLITS_PER_TEST)
        if self.shares_a_normaliser:
            parts = [replace(part, weight=part.share) for part in recipe.parts]
            return self._count_and_run(step, replace(recipe, parts=parts), inner)
        return self._weigh_and_run(step, recipe, inner)

    @functools.cached_property
    def _normalisers(self) -> Normalisers:
        return Normalisers(self._context.model)

    def _weigh_and_run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        if not self._has_compared and compares_samples(step, recipe, self._rows(recipe)):
            context = self._context
            raise context.stop('oom', stop_message(context.journal.iteration, context.suits_fit))
        self._has_compared = True
        weighed = self._measurer.weigh(step, recipe)
        if isinstance(weighed, Outcome):  # measuring didn't fit
            return weighed
        if not self._findings.counts and not recipe.is_internal:
            watch = NothingToCount(self._normalisers)
            outcome = inner(replace(weighed, monitors=(*weighed.monitors, watch)))
            if not _has(outcome, NothingToCount.FAULT):
                outcome.recipe = weighed  # other policies may run it again, without the watch
                return outcome
            self._findings = Findings()
        return self._count_and_run(step, weighed, inner)

    def _count_and_run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        """A pass without gradients finds the whole batch's normalisers."""
        normalisers = self._normalisers
        if not self._findings.counts:
            return inner(recipe)
        factors: list[Factors] = [{} for _ in recipe.parts]
        counting = [
            replace(part, context=functools.partial(normalisers.recorded, its_factors))
            for part, its_factors in zip(recipe.parts, factors)
        ]
        outcome = step.attempt(recipe.without_gradients(counting))
        if needs_another_plan(outcome):
            return outcome
        shared = functools.partial(normalisers.shared, factors, sums=self._findings.shared_by)
        parts = [
            replace(part, context=functools.partial(shared, part.share)) for part in recipe.parts
        ]
        return inner(replace(recipe, parts=parts))

    def _rows(self, recipe: Recipe) -> Sequence[int]:
        """As many on every rank."""
        rows = [row for part in recipe.parts for row in part.samples or ()]
        return rows[: -self._context.peers.highest(-len(rows))[0]]


def _has(outcome: Outcome, fault: Fault) -> bool:
    return any(one.where == fault.where for one in outcome.culprits)
