"""Detect steady growth in the readings of one gauge.

Readings are grouped into blocks of 10, 20, 40, ... iterations: long blocks show slow leaks. The
minimum of a block is its "floor", which excludes the current batch and other temporary memory.
Other blocks end at an "occasion" (an epoch, a validation or a skipped batch), to show its leaks.
"""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import Iterable, Iterator, NamedTuple, Sequence

BLOCK = 10
_BLOCK_LENGTHS = 16


class Growth(NamedTuple):
    rate: float  # bytes per iteration
    lump: float  # bytes per block
    span: int  # iterations over which it was measured


def steady_growth(floors: Sequence[tuple[int, float]], least_rise: float) -> Growth | None:
    """The growth of (iteration, floor) pairs. None if it is small, one jump, or slowing down."""
    rises = [after[1] - before[1] for before, after in zip(floors, floors[1:])]
    # The lower median, so that one big jump and one flat block don't average to growth.
    lump = sorted(rises)[(len(rises) - 1) // 2]
    if lump * len(rises) < least_rise:
        return None
    stalls = [rise < lump / 3 for rise in rises]
    # Noise may hide one rise, but a large drop means that the memory was freed.
    if stalls[-1] or sum(stalls) > len(rises) // 6 or min(rises) < -lump / 2:
        return None
    half = len(rises) // 2
    if median(rises[-half:]) < 0.6 * median(rises[:half]):
        return None
    span = floors[-1][0] - floors[0][0]
    usual = [rise for rise in rises if lump / 3 <= rise <= lump * 3]
    return Growth(sum(usual) / len(usual) * len(rises) / span, lump, span)


class Floors:
    """The floors of the last few blocks of one length, or of one kind of occasion.

    It takes `to_suspect` floors to suspect a leak, and `to_confirm` floors to confirm it.
    """

    def __init__(self, to_suspect: int, to_confirm: int) -> None:
        self.to_suspect, self.to_confirm = to_suspect, to_confirm
        self.closed = 0
        self.at_record = False
        self._record = float('-inf')
        self._floors: deque[tuple[int, float]] = deque(maxlen=to_confirm)

    def close(self, iteration: int, floor: float) -> None:
        self._floors.append((iteration, floor))
        self.closed += 1
        self.at_record = floor > self._record
        self._record = max(floor, self._record)

    def last(self, count: int) -> list[tuple[int, float]]:
        return list(self._floors)[-count:]

    def growth(self, count: int, least_rise: float) -> Growth | None:
        return steady_growth(self.last(count), least_rise) if self.closed >= count else None


class _OccasionHistory:
    """Blocks that end at one kind of occasion, and how the gauge jumped across each."""

    def __init__(self) -> None:
        self.floors = Floors(to_suspect=3, to_confirm=5)
        self.jumps: deque[tuple[int, float]] = deque(maxlen=32)
        self.began = 0
        self.lowest = float('inf')


class Trend:
    """One gauge's history, in a bounded size."""

    def __init__(self, occasions: Iterable[str] = ()) -> None:
        self._levels = [Floors(to_suspect=4, to_confirm=8) for _ in range(_BLOCK_LENGTHS)]
        self._occasions = {name: _OccasionHistory() for name in occasions}
        self._block: list[float] = []
        self._count = 0
        self._previous = 0.0
        self._offset = 0.0

    def add(self, value: float, occasions: Iterable[str] = ()) -> None:
        """Add one iteration's reading. `occasions` happened since the previous reading."""
        value += self._offset
        for name in occasions if self._count else ():
            occasion = self._occasions[name]
            occasion.jumps.append((self._count, value - self._previous))
            # The minimum of only a few readings is not a reliable floor.
            if self._count - occasion.began >= BLOCK // 2:
                occasion.floors.close(self._count, occasion.lowest)
                occasion.began, occasion.lowest = self._count, value
        for occasion in self._occasions.values():
            if value < occasion.lowest:
                occasion.lowest = value
        self._count += 1
        self._previous = value
        self._block.append(value)
        if len(self._block) == BLOCK:
            floor = min(self._block)
            self._block.clear()
            for level in self._levels:
                level.close(self._count, floor)
                if level.closed % 2:
                    break
                floor = min(floor for _, floor in level.last(2))

    def overlook(self, change: float) -> None:
        """Ignore a change that the leak detection itself has just caused."""
        self._offset -= change

    def series(self) -> Iterator[Floors]:
        """Every series of floors that is long enough to check for growth."""
        for floors in (*self._levels, *(each.floors for each in self._occasions.values())):
            if floors.closed >= floors.to_suspect:
                yield floors

    def occasions_behind(self, growth: Growth) -> dict[str, float]:
        """The occasions whose jumps explain the growth, each with its median jump in bytes."""
        behind = {}
        since = self._count - growth.span - BLOCK
        for name, occasion in self._occasions.items():
            jumps = [jump for jump in occasion.jumps if jump[0] >= since]
            if len(jumps) >= 2:
                gap = (jumps[-1][0] - jumps[0][0]) / (len(jumps) - 1)
                jump = median(size for _, size in jumps)
                if gap >= 2 and jump / gap >= 0.6 * growth.rate:
                    behind[name] = jump
        return behind
