"""Decide when to save by the clock."""

from __future__ import annotations

import time

_SHARE_OF_THE_RUN = 0.01
# A save counts as at least this slow. That covers the first one, and spares a fast disk from wear.
_BYTES_A_SECOND, _LEAST_SECONDS = 200e6, 0.1


class Clock:
    """`size` is about that of a checkpoint. With no `interval`, saves take 1% of the time."""

    def __init__(self, size: int, interval: float | None) -> None:
        self._least, self._interval = _LEAST_SECONDS + size / _BYTES_A_SECOND, interval
        self.note_save(0.0)

    def note_save(self, seconds: float) -> None:
        self._wait = self._interval or max(seconds, self._least) / _SHARE_OF_THE_RUN
        self.postpone()

    def postpone(self) -> None:
        self._due = time.monotonic() + self._wait

    def is_due(self) -> bool:
        return time.monotonic() >= self._due
