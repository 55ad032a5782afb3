"""Errors with which frameworks reject a sample."""

from __future__ import annotations

import re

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
