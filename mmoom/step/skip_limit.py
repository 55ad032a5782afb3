"""Decide when so many batches were skipped that the run should stop."""

from __future__ import annotations

from collections import deque

WINDOW = 100
_USUAL_SHARE = 0.5


class SkipLimit:
    def __init__(self, max_consecutive: int, max_share: float | None = None) -> None:
        self.total = 0
        self.in_a_row = 0
        self.ever_trained = False
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._max_consecutive = max_consecutive
        self._max_share = _USUAL_SHARE if max_share is None else max_share

    def add(self, lost: bool) -> None:
        self.total += lost
        self.in_a_row = self.in_a_row + 1 if lost else 0
        self.ever_trained |= not lost
        self._recent.append(lost)

    def excess(self) -> str | None:
        """Which batches are too many, or None while the run may go on."""
        if self.in_a_row >= self._max_consecutive:
            return f'{self.in_a_row} batch{"es" * (self.in_a_row > 1)} in a row'
        if sum(self._recent) > self._max_share * WINDOW:
            return f'{sum(self._recent)} of the last {len(self._recent)} batches'
        return None
