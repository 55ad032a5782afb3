"""Passes that are rolled back, run to learn what a plan needs to know."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from dataclasses import replace
from typing import Iterator, Sequence

import torch

from mmoom.fit.parts import Factors, Normalisers, grows_with_the_batch, lone_values_allowed
from mmoom.fit.profile import Call, Profiler
from mmoom.step.outcome import Outcome, Recipe, Status, Until
from mmoom.step.trainer import Trainer
from mmoom.step.transaction import Transaction
from mmoom.step.work import Part

_SAMPLES_TO_ASK = 3


class Measurer:
    """Every rank runs the same passes, since a forward pass may hold collectives."""

    def __init__(self, trainer: Trainer) -> None:
        self.loss_is_summed: bool | None = None
        self._trainer = trainer

    def profile(self, step: Transaction, size: int) -> tuple[Call, int] | None:
        """A profile of the lightest samples, and how many they were. None if even one won't fit."""
        for count in (2, 1) if size > 1 else (len(step.work.batch.loads()),):
            profiler = Profiler(self._trainer.model, count)
            part = Part(_lightest(step)[:count] if size > 1 else None, context=profiler.recording)
            if step.attempt(self._rehearsal([part])).status is not Status.OUT_OF_MEMORY:
                return profiler.root, count
        return None

    def weigh(self, step: Transaction, recipe: Recipe, size: int) -> Recipe | Outcome:
        """Make a split recipe's parts add up to the batch, or say how that ran out of memory."""
        for sample in _lightest(step)[: min(size, _SAMPLES_TO_ASK)]:
            if self.loss_is_summed is None and (failed := self._ask(step, recipe, sample)):
                return failed
        parts = [replace(p, weight=1 if self.loss_is_summed else p.share) for p in recipe.parts]

        normalisers = Normalisers(self._trainer.model)
        if normalisers.losses:
            factors: list[Factors] = [{} for _ in parts]
            counting = [
                replace(part, context=functools.partial(normalisers.recorded, its_factors))
                for part, its_factors in zip(parts, factors)
            ]
            outcome = step.attempt(self._forward_only(recipe, counting))
            if outcome.status in (Status.OUT_OF_MEMORY, Status.UNFIT_BLOCK):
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

    def _ask(self, step: Transaction, recipe: Recipe, sample: int) -> Outcome | None:
        losses = []
        for times in (1, 2):
            outcome = step.attempt(self._forward_only(recipe, [Part([sample] * times)]))
            if outcome.status in (Status.OUT_OF_MEMORY, Status.UNFIT_BLOCK):
                return outcome
            losses.append(outcome.loss or 0.0)
        answers = self._trainer.peers.gather(grows_with_the_batch(*losses))
        self.loss_is_summed = next((answer for answer in answers if answer is not None), None)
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
