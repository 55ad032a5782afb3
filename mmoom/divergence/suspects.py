"""Find the samples behind a spike."""

from __future__ import annotations

from typing import Sequence

import torch

from mmoom.step.recipe import Recipe, Until
from mmoom.step.samples import Sample
from mmoom.step.transaction import Transaction
from mmoom.step.work import Part

_BRIGHTER = 15  # a 12-bit image has 16 times the values of an 8-bit one


def mark_bright(samples: Sequence[Sample], usual: float) -> bool:
    """Give a flaw to those whose values are far larger than usual. Return whether any are."""
    # Whole numbers above 1 are 8-bit values, also if the first batch was too dark to reach 255.
    ceiling = max(usual, 255) if usual > 1 and usual == int(usual) else usual
    bright = [sample for sample in samples if 0 < _BRIGHTER * ceiling < sample.largest]
    for sample in bright:
        flaw = f'values up to {sample.largest:,.6g}, where others reach {usual:,.6g}'
        sample.flaws = sample.flaws or [flaw]
    return bool(bright)


def losses_alone(step: Transaction) -> list[float | None]:
    """Each sample's loss, without the others. All ranks call it together."""
    size = -step.context.peers.highest(-step.work.batch.size)[0]
    recipes = [Recipe([Part([row])], Until.LOSS).within(torch.no_grad) for row in range(size)]
    return [step.attempt(recipe).loss for recipe in recipes] if size > 1 else []


def mark_lossy(samples: Sequence[Sample], losses: Sequence[float | None], limit: float) -> None:
    marked = [(one, loss) for one, loss in zip(samples, losses) if loss and loss > limit]
    for sample, loss in marked if len(marked) < len(losses) else ():
        sample.flaws.append(f'a loss of {loss:.3g} by itself')
