"""Decide whether a loss that has stayed high is a divergence, or a run that is still learning."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from mmoom.divergence.history import exceeds

# How far the loss of the last few steps may be above that of a kept state.
DIVERGED = 10
# Of a blank model's loss. Heavy-tailed targets throw a healthy run less far, and it comes back.
RUINED = 10_000
_CHECKS = 5
# A rewind loses up to about so many times the span of the checks.
_SPANS_TO_RECOVER = 5


class Losses(NamedTuple):
    """`level` is that of the last few steps. The others are one batch's, by its weights."""

    level: float
    present: float
    earlier: float
    blank: float

    @property
    def ceiling(self) -> float:
        """The most that a healthy run reaches. For some losses a blank model is the best one."""
        is_telling = math.isfinite(self.blank) and not exceeds(self.earlier, self.blank, DIVERGED)
        return self.blank if is_telling else self.earlier + math.sqrt(RUINED) * abs(self.earlier)

    @property
    def are_ruined(self) -> bool:
        """A warm restart raises the loss too, but leaves the model better than a blank one."""
        is_worse = exceeds(self.present, self.earlier, math.sqrt(DIVERGED))
        return is_worse and min(self.level, self.present) > self.ceiling


class SlowRise:
    """`since` is the iteration before the rise."""

    def __init__(self, since: int) -> None:
        self.since = since
        self._excess: deque[float] = deque(maxlen=_CHECKS)

    def is_lasting(self, losses: Losses) -> bool:
        """Call it at each check that finds the weights ruined. Are they too slow to recover?"""
        if exceeds(min(losses.level, losses.present), losses.ceiling, RUINED):
            return True
        self._excess.append(max(losses.level - losses.earlier, 0))
        if len(self._excess) < _CHECKS or not max(self._excess):
            return False
        pace = self._excess[-1] / max(self._excess)
        return losses.earlier + self._excess[-1] * pace**_SPANS_TO_RECOVER > losses.ceiling
