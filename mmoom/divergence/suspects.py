"""Find the images whose values are beyond the range of those that have trained."""

from __future__ import annotations

from typing import Sequence

from mmoom.batch.samples import Sample

# A 12-bit image has 16 times the values of an 8-bit one, and a 16-bit image 257 times.
_BEYOND_8_BITS, _BEYOND_FLOATS = 15, 100
_SMALLEST_IMAGE = 8


def mark_bright(samples: Sequence[Sample], usual: float) -> bool:
    """Leave a flaw on those, and on no others. Return whether there are any.

    Only images have a range to keep to. Other inputs may be heavy-tailed.
    """
    if usual > 1 and usual == int(usual):  # also if the first batch was too dark to reach 255
        limit = _BEYOND_8_BITS * max(usual, 255)
    else:  # if all of a batch's samples are larger, the data has changed
        least = min(one.largest for one in samples) if len(samples) > 1 else 0
        limit = _BEYOND_FLOATS * max(usual, least, 1)
    for sample in samples:
        is_an_image = len(sample.size) == 2 and min(sample.size) >= _SMALLEST_IMAGE
        is_bright = is_an_image and usual > 0 and sample.largest > limit
        flaw = f'values up to {sample.largest:,.6g}, where others reach {usual:,.6g}'
        sample.flaws = [flaw] * is_bright
    return any(sample.flaws for sample in samples)
