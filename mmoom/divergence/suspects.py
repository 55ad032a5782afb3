"""Find the samples behind a spike."""

from __future__ import annotations

from statistics import median_low
from typing import Sequence

import torch

from mmoom.step.recipe import Recipe, Until
from mmoom.step.samples import Sample
from mmoom.step.transaction import Transaction
from mmoom.step.work import Part

_BRIGHTER = 8


def mark_bright(samples: Sequence[Sample]) -> None:
    """Such as a 16-bit image among 8-bit ones."""
    usual = median_low([sample.largest for sample in samples if sample.largest] or [0])
    for sample in samples:
        if usual and sample.largest > _BRIGHTER * usual and not sample.flaws:
            flaw = f'values up to {sample.largest:,.6g}, where others reach {usual:,.6g}'
            sample.flaws.append(flaw)


def losses_alone(step: Transaction) -> list[float | None]:
    """Each sample's loss, without the others. All ranks call it together."""
    size = -step.context.peers.highest(-step.work.batch.size)[0]
    recipes = [Recipe([Part([row])], Until.LOSS).within(torch.no_grad) for row in range(size)]
    return [step.attempt(recipe).loss for recipe in recipes] if size > 1 else []


def mark_lossy(samples: Sequence[Sample], losses: Sequence[float | None], limit: float) -> None:
    marked = [(one, loss) for one, loss in zip(samples, losses) if loss and loss > limit]
    for sample, loss in marked if len(marked) < len(losses) else ():
        sample.flaws.append(f'a loss of {loss:.3g} by itself')
