"""Decide when so many samples are bad that the fault is in the set-up."""

from __future__ import annotations

import math
from collections import deque

from mmoom.step.skip_limit import WINDOW

_USUAL_SHARE = 0.05
# A damaged folder loses whole batches, but only a few.
_FEWEST_BATCHES = 20
# With small batches, WINDOW of them are too few to tell 3% from 10%.
_FEWEST_SAMPLES = 1000


class SampleLimit:
    """With no `max_share`, the share must be above the usual one by more than chance explains."""

    def __init__(self, max_share: float | None) -> None:
        self._max_share = max_share
        self._sizes: deque[int] = deque()
        self._lost: deque[int] = deque()
        self._seen = 0

    def begin(self, size: int) -> None:
        """A new iteration, with this many samples on all ranks together."""
        self._sizes.append(size)
        self._lost.append(0)
        self._seen += size
        while len(self._sizes) > WINDOW and self._seen - self._sizes[0] >= _FEWEST_SAMPLES:
            self._seen -= self._sizes.popleft()
            self._lost.popleft()

    def lose(self, count: int) -> None:
        self._lost[-1] += count

    def excess(self) -> str | None:
        """Which samples are too many, or None while the run may go on."""
        lost, seen = sum(self._lost), self._seen
        if self._max_share is not None:
            is_excess = lost > self._max_share * seen * max(1, WINDOW / len(self._sizes))
        else:
            is_spread = sum(map(bool, self._lost)) >= _FEWEST_BATCHES
            is_excess = is_spread and lost > _USUAL_SHARE * seen + 3 * math.sqrt(
                _USUAL_SHARE * seen
            )
        return f'{lost:,} of the last {seen:,} samples' if is_excess else None
