"""Measuring passes, which are rolled back: the profile, and the weights of a split's parts."""

from __future__ import annotations

import functools
import math
import statistics
from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator

import torch

from mmoom.batch.base import Part
from mmoom.oom.monitor import needs_another_plan
from mmoom.oom.plan_cache import pixels_of
from mmoom.oom.profile import Call, Profiler
from mmoom.oom.rescues.loss_weights import growth, weight_for
from mmoom.step.context import RunContext
from mmoom.step.lone_values import lone_values_allowed
from mmoom.step.recipe import Outcome, Recipe, Status, Until
from mmoom.step.transaction import Transaction
from mmoom.utils.tensors import gradients_of, total_norm

# A loss's growth can change as the model learns, so it is measured again, ever more rarely.
_LONGEST_WAIT = 64
# How far a measured power of the batch size may be from 0 or 1: to be used, and to count as proof.
_CLEAR, _EXACT = 0.15, 0.01


class Measurer:
    """Every rank runs the same passes, since a forward pass may hold collectives.

    `checked_growth` is 0 or 1 if the gradients were seen to be a mean or a sum over the samples.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._growth, self._parts = 0.0, 0
        self._wait, self._waited = 0, 0
        self.checked_growth: int | None = None

    def profile(self, step: Transaction, size: int) -> tuple[Call, int, int] | None:
        """A profile of the lightest samples, their number and their pixels, if even one fits."""
        for count in (2, 1) if size > 1 else (len(step.work.batch.loads()),):
            profiler = Profiler(self._context.model, count)
            # In reverse order, so that they are copied: a view would count as the whole batch.
            samples = sorted(_lightest(step)[:count], reverse=True) if size > 1 else None
            part = Part(samples, context=profiler.recording)
            forward = Recipe([part], Until.LOSS, packs_saved_tensors=True)
            outcome = step.attempt(self.allowing_single_samples(forward))
            if outcome.status is not Status.OUT_OF_MEMORY:
                loads = step.work.batch.loads()
                return profiler.root, count, pixels_of([loads[i] for i in samples or range(count)])
        return None

    def weigh(self, step: Transaction, recipe: Recipe) -> Recipe | Outcome:
        """Return the recipe with its parts weighted, or the outcome of a pass that didn't fit."""
        # How far a clamp acts depends on the size of the parts.
        is_outdated = self._growth > 0 and len(recipe.parts) != self._parts
        if self._waited >= self._wait or is_outdated:
            first, second = (list(part.samples or ()) for part in recipe.parts[:2])
            failed = self._measure_growth(step, recipe, first[: len(second)], second)
            if failed and failed.status is Status.OUT_OF_MEMORY:
                lightest = _lightest(step)
                failed = self._measure_growth(step, recipe, lightest[:1], lightest[1:2])
            if failed:
                return failed
            self._check_with_gradients(step, recipe, first[: len(first) // 2])
            self._parts = len(recipe.parts)
        self._waited += 1
        parts = [replace(p, weight=weight_for(p.share, self._growth)) for p in recipe.parts]
        return replace(recipe, parts=parts)

    def allowing_single_samples(self, recipe: Recipe) -> Recipe:
        return recipe.within(functools.partial(lone_values_allowed, self._context.model))

    def fits_alone(self, step: Transaction, recipe: Recipe, sample: int) -> bool:
        # The recipe that failed may have been that of a pass without gradients.
        contexts = tuple(context for context in recipe.contexts if context is not torch.no_grad)
        alone = Recipe([Part([sample])], Until.BACKWARD, contexts=contexts)
        return step.attempt(self.allowing_single_samples(alone)).status is not Status.OUT_OF_MEMORY

    def _measure_growth(
        self, step: Transaction, recipe: Recipe, some: list[int], others: list[int]
    ) -> Outcome | None:
        """Compare the loss of some samples with that of the same samples twice, which has no noise.

        That misleads a loss that compares samples, so any growth is confirmed with other samples.
        """
        losses: list[float] = []
        answer = None
        for samples in (some + some, some, others, some + others):
            outcome = step.attempt(recipe.without_gradients([Part(samples)]))
            if needs_another_plan(outcome):
                return outcome
            losses.append(outcome.loss or 0.0)
            if len(losses) == 2 and not (answer := self._agreed(growth(losses[1], losses[0]))):
                break
        if answer:
            confirmed = self._agreed(growth((losses[1] + losses[2]) / 2, losses[3]))
            answer = None if confirmed is None else min(answer, confirmed)
        if answer is not None:
            self._growth = answer
            self._wait, self._waited = min(2 * self._wait or 1, _LONGEST_WAIT), 0
        return None

    def _check_with_gradients(self, step: Transaction, recipe: Recipe, some: list[int]) -> None:
        """A loss's value can mislead: it may hold a large constant, or need gradients to run."""
        self.checked_growth = None
        if self._context.peers.highest(not some)[0]:  # two samples don't fit with gradients
            return
        norms: list[float] = []
        losses = []
        for samples in (some, some + some):
            part = Part(samples, context=functools.partial(self._recording_gradient_norm, norms))
            outcome = step.attempt(replace(recipe, parts=[part], until=Until.BACKWARD))
            if outcome.status is not Status.HEALTHY:
                return
            losses.append(outcome.loss or 0.0)
        power = self._agreed(math.log2(norms[1] / norms[0]) if all(norms) else None)
        by_loss = self._agreed(growth(*losses))
        if (
            power is None
            or (nearest := round(power)) not in (0, 1)
            or abs(power - nearest) > _CLEAR
        ):
            return
        if by_loss != nearest or not self._wait:
            self._growth = nearest
        if self._growth == nearest and abs(power - nearest) < _EXACT:
            self.checked_growth = nearest

    @contextmanager
    def _recording_gradient_norm(self, norms: list[float]) -> Iterator[None]:
        parameters = self._context.gradient_holders()
        for parameter in parameters:  # the rollback brings those of earlier batches back
            parameter.grad = None
        try:
            yield
        finally:
            norms.append(total_norm(gradients_of(parameters), self._context.device))

    def _agreed(self, answer: float | None) -> float | None:
        known = [one for one in self._context.peers.gather(answer) if one is not None]
        return statistics.median_low(known) if known else None


def _lightest(step: Transaction) -> list[int]:
    """Samples with no instances come last: much of the loss doesn't run for them."""
    loads = step.work.batch.loads()
    return sorted(range(len(loads)), key=lambda i: (loads[i][0], not loads[i][1], loads[i][1]))
