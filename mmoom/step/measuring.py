"""Passes that are rolled back, run to learn what a plan needs to know."""

from __future__ import annotations

import functools
import statistics
from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator, Sequence

import torch

from mmoom.fit.parts import Factors, Normalisers, growth, lone_values_allowed
from mmoom.fit.profile import Call, Profiler
from mmoom.step.outcome import Outcome, Recipe, Status, Until
from mmoom.step.trainer import Trainer
from mmoom.step.transaction import Transaction
from mmoom.step.work import Part

# A loss's growth can change as the model learns, so it is measured again, ever more rarely.
_LONGEST_WAIT = 64
_NO_FIT = (Status.OUT_OF_MEMORY, Status.UNFIT_BLOCK)


class Measurer:
    """Every rank runs the same passes, since a forward pass may hold collectives."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._growth = 0
        self._wait, self._waited = 0, 0

    def profile(self, step: Transaction, size: int) -> tuple[Call, int] | None:
        """A profile of the lightest samples, and how many they were. None if even one won't fit."""
        for count in (2, 1) if size > 1 else (len(step.work.batch.loads()),):
            profiler = Profiler(self._trainer.model, count)
            part = Part(_lightest(step)[:count] if size > 1 else None, context=profiler.recording)
            if step.attempt(self._rehearsal([part])).status is not Status.OUT_OF_MEMORY:
                return profiler.root, count
        return None

    def weigh(self, step: Transaction, recipe: Recipe) -> Recipe | Outcome:
        """Make a split recipe's parts add up to the batch, or say how that ran out of memory."""
        if self._waited >= self._wait:
            failed = self._measure_growth(step, recipe, list(recipe.parts[0].samples or ()))
            if failed and failed.status is Status.OUT_OF_MEMORY:
                failed = self._measure_growth(step, recipe, _lightest(step)[:1])
            if failed:
                return failed
        self._waited += 1
        parts = [replace(part, weight=part.share ** (1 - self._growth)) for part in recipe.parts]

        normalisers = Normalisers(self._trainer.model)
        if normalisers.losses:
            factors: list[Factors] = [{} for _ in parts]
            counting = [
                replace(part, context=functools.partial(normalisers.recorded, its_factors))
                for part, its_factors in zip(parts, factors)
            ]
            outcome = step.attempt(self._forward_only(recipe, counting))
            if outcome.status in _NO_FIT:
                return outcome
            parts = [
                replace(part, context=functools.partial(normalisers.shared, factors, part.share))
                for part in parts
            ]
        return self.allowing_lone_values(replace(recipe, parts=parts))

    def allowing_lone_values(self, recipe: Recipe) -> Recipe:
        return replace(recipe, context=functools.partial(lone_values_allowed, self._trainer.model))

    def fits_alone(self, step: Transaction, recipe: Recipe, sample: int) -> bool:
        alone = replace(
            self._rehearsal([Part([sample])]), blocks=recipe.blocks, until=Until.BACKWARD
        )
        return step.attempt(alone).status is not Status.OUT_OF_MEMORY

    def _measure_growth(
        self, step: Transaction, recipe: Recipe, samples: list[int]
    ) -> Outcome | None:
        losses = []
        for times in (2, 1):
            outcome = step.attempt(self._forward_only(recipe, [Part(samples * times)]))
            if outcome.status in _NO_FIT:
                return outcome
            losses.append(outcome.loss or 0.0)
        answers = self._trainer.peers.gather(growth(losses[1], losses[0]))
        if known := [answer for answer in answers if answer is not None]:
            self._growth = statistics.median_low(known)
            self._wait, self._waited = min(2 * self._wait or 1, _LONGEST_WAIT), 0
        return None

    def _rehearsal(self, parts: Sequence[Part]) -> Recipe:
        return self.allowing_lone_values(Recipe(parts, until=Until.LOSS))

    def _forward_only(self, recipe: Recipe, parts: Sequence[Part]) -> Recipe:
        @contextmanager
        def context() -> Iterator[None]:
            with torch.no_grad(), lone_values_allowed(self._trainer.model):
                yield

        return replace(recipe, parts=parts, until=Until.LOSS, context=context)


def _lightest(step: Transaction) -> list[int]:
    """Samples with no instances come last: much of the loss doesn't run for them."""
    loads = step.work.batch.loads()
    return sorted(range(len(loads)), key=lambda i: (loads[i][0], not loads[i][1], loads[i][1]))
