"""Errors with which frameworks reject a sample, and the search for the sample that they mean."""

from __future__ import annotations

import re
from typing import Callable, ContextManager

from mmoom.step.recipe import Recipe, Until
from mmoom.step.transaction import Transaction
from mmoom.step.work import Part

# torch's checks of class numbers and token ids, and torchvision's and DETR's checks of boxes.
_ABOUT_A_SAMPLE = re.compile(
    r'Target -?\d+ is out of bounds|Class values must be (smaller than|non-negative)'
    r'|index out of range in self|all elements of target should be between 0 and 1'
    r'|bounding boxes should have positive height and width|Expected target boxes to be a tensor'
    r'|boxes\d must be in .x0, y0, x1, y1|assert \(boxes\d\[:, 2:\] >= boxes\d\[:, :2\]\)'
)
_ABOUT_AN_INDEX_OR_SIZE = re.compile(
    r"^IndexError|out of (bounds|range)|equal size|size mismatch|must match|sizes? don't match"
)
_ABOUT_A_LONE_VALUE = re.compile('Expected more than 1 value per channel when training')


def is_about_a_sample(text: str) -> bool:
    return bool(_ABOUT_A_SAMPLE.search(text))


def may_be_about_a_target(text: str) -> bool:
    """Bugs raise these too, so they count only where a target is known to be flawed."""
    return bool(_ABOUT_AN_INDEX_OR_SIZE.search(text)) or is_about_a_sample(text)


def is_about_a_lone_value(text: str) -> bool:
    """BatchNorm's, on one sample with a 1x1 map."""
    return bool(_ABOUT_A_LONE_VALUE.search(text))


def rejected_alone(
    step: Transaction, allowing_one: Callable[[], ContextManager[None]], has_trained: bool
) -> dict[int, str] | None:
    """Run each sample alone, and return this rank's rows that are rejected again, with the errors.

    None, on all ranks, unless that shows samples to be the cause: some fail, and others run.
    With batches of one, the others are those that the model `has_trained` on.
    """
    batch, peers = step.work.batch, step.context.peers
    size, rejected = batch.size, {}
    any_ran = has_trained and size == 1 and batch.is_understood
    for row in range(peers.highest(size)[0]):
        # A rank with fewer samples repeats its last.
        row = min(row, size - 1)
        part = Part([row]) if size > 1 else Part()
        outcome = step.attempt(Recipe([part], Until.LOSS).within(allowing_one))
        any_ran |= all(fault.rank != peers.rank for fault in outcome.faults)
        for fault in outcome.faults:
            if fault.rank == peers.rank and is_about_a_sample(fault.text):
                rejected[row] = fault.text
    return rejected if all(peers.highest(bool(rejected), any_ran)) else None
