"""Find the largest batch that fits, in few trials."""

from __future__ import annotations

from typing import Callable

# A trial costs several steps, so the search stops at this relative precision.
_RESOLUTION = 0.03
# The limit is checked after an operator allocates, so a trial must stay near a size that fitted.
_MAX_GROWTH = 4


def largest_fitting(peak_of: Callable[[int], int | None], limit: int, most: int) -> int:
    """`peak_of` returns None for a size that doesn't fit. Returns a size that was tried, or 0."""
    peaks: dict[int, int] = {}
    fits, fails = 0, most + 1
    size = min(2, most)  # BatchNorm may refuse a single sample
    while True:
        peak = peak_of(size)
        if peak is None:
            fails = size
        else:
            fits, peaks[size] = size, peak
        step = max(1, int(fits * _RESOLUTION))
        if fails - fits <= (step if fails <= most else 1):
            return fits
        size = min(max(_extrapolate(peaks, limit), fits + step), most)
        if size >= fails:
            size = (fits + fails) // 2


def _extrapolate(peaks: dict[int, int], limit: int) -> int:
    if len(peaks) < 2:
        return 2 * max(peaks, default=0)
    small, large = sorted(peaks)[-2:]
    per_sample = max(peaks[large] - peaks[small], 1) / (large - small)
    return min(large + int((limit - peaks[large]) / per_sample), large * _MAX_GROWTH)
