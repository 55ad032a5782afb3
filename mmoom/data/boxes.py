"""What can be wrong with boxes: corners (4 columns), rotated (5) or quadrilaterals (8)."""

from __future__ import annotations

from typing import Sequence

import numpy as np

# Annotation tools overshoot the edge by a little, and training doesn't mind.
_TOLERATED_OVERHANG = 0.05
_WORDS = {
    'non-finite': ('a non-finite box', 'non-finite boxes'),
    'flipped': ('a flipped box', 'flipped boxes'),
    'empty': ('a zero-size box', 'zero-size boxes'),
    'outside': ('a box outside the image', 'boxes outside the image'),
}


def box_flaws(boxes: np.ndarray, size: Sequence[int] = ()) -> dict[str, np.ndarray]:
    """The rows of each kind of flaw that is there. A box gets only its first flaw.

    `size` is the image's height and width. A box is outside if its centre is, or if it is upright
    and sticks far out. The corners of a rotated box often do.
    """
    if not len(boxes) or _are_plainly_sound(boxes, size):
        return {}
    with np.errstate(all='ignore'):
        tests = {'non-finite': ~np.isfinite(boxes).all(1)}
        if boxes.shape[1] in (4, 5, 8):
            sides = _sides(boxes)
            tests.update(flipped=(sides < 0).any(1), empty=(sides == 0).any(1))
            if len(size) == 2:
                tests['outside'] = _are_outside(boxes, np.array(size[::-1]))
    found, taken = {}, np.zeros(len(boxes), bool)
    for kind, is_flawed in tests.items():
        if len(rows := np.flatnonzero(is_flawed & ~taken)):
            found[kind] = rows
        taken |= is_flawed
    return found


def in_words(kind: str, count: int) -> str:
    return _WORDS[kind][0] if count == 1 else f'{count:,} {_WORDS[kind][1]}'


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """The upright box around each: x1, y1, x2, y2."""
    if boxes.shape[1] == 8:
        points = boxes.reshape(-1, 4, 2)
        return np.concatenate([points.min(1), points.max(1)], 1)
    if boxes.shape[1] == 5:
        cos, sin = np.abs(np.cos(boxes[:, 4:])), np.abs(np.sin(boxes[:, 4:]))
        half = (boxes[:, 2:4] * cos + boxes[:, [3, 2]] * sin) / 2
        return np.concatenate([boxes[:, :2] - half, boxes[:, :2] + half], 1)
    return boxes[:, :4]


def _are_plainly_sound(boxes: np.ndarray, size: Sequence[int]) -> bool:
    """The usual case, which every step meets. For a few rows, Python is faster than NumPy."""
    if boxes.shape[1] != 4 or len(size) != 2:
        return False
    height, width = size
    return all(
        0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height for x1, y1, x2, y2 in boxes.tolist()
    )


def _sides(boxes: np.ndarray) -> np.ndarray:
    if boxes.shape[1] == 4:
        return boxes[:, 2:] - boxes[:, :2]
    if boxes.shape[1] == 5:
        return boxes[:, 2:4]
    # Points on one line have no area. Each corner gives a triangle, so their order doesn't matter.
    points = boxes.reshape(-1, 4, 2).astype(np.float64)
    one, other = np.roll(points, 1, 1) - points, np.roll(points, -1, 1) - points
    areas = np.abs(one[..., 0] * other[..., 1] - one[..., 1] * other[..., 0])
    return areas.max(1, keepdims=True)


def _are_outside(boxes: np.ndarray, extent: np.ndarray) -> np.ndarray:
    corners = corners_of(boxes)
    low, high = corners[:, :2], corners[:, 2:]
    centres = (low + high) / 2
    outside = (centres < 0) | (centres > extent)
    if boxes.shape[1] == 4:
        outside |= np.maximum(-low, high - extent) > extent * _TOLERATED_OVERHANG
    return outside.any(1)
