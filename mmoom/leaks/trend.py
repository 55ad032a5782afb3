"""Does the floor that a gauge returns to keep rising?

Readings are cut into blocks, and each block is reduced to its lowest reading, which removes the
batch in flight and other passing allocations. Blocks of doubling lengths find slow leaks. Blocks
that end at an epoch, a validation or a skipped batch find leaks that come with those.
"""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import Iterable, Iterator, NamedTuple, Sequence

BLOCK = 10
_DOUBLINGS = 16


class Growth(NamedTuple):
    rate: float  # bytes an iteration
    lump: float  # bytes a block
    span: int  # iterations of evidence


def steady_growth(floors: Sequence[tuple[int, float]], least_rise: float) -> Growth | None:
    """The growth of (iteration, floor) pairs, unless it is small, a mere step, or tailing off."""
    rises = [after[1] - before[1] for before, after in zip(floors, floors[1:])]
    # The lower median, so that one big step and one flat block don't average to growth.
    lump = sorted(rises)[(len(rises) - 1) // 2]
    if lump * len(rises) < least_rise:
        return None
    stalls = [rise < lump / 3 for rise in rises]
    # Noise may hide one rise, but memory that was given back was no leak.
    if stalls[-1] or sum(stalls) > len(rises) // 6 or min(rises) < -lump / 2:
        return None
    half = len(rises) // 2
    if median(rises[-half:]) < 0.6 * median(rises[:half]):
        return None
    span = floors[-1][0] - floors[0][0]
    usual = [rise for rise in rises if lump / 3 <= rise <= lump * 3]
    return Growth(sum(usual) / len(usual) * len(rises) / span, lump, span)


class Floors:
    """The last few floors of one way of cutting blocks.

    `to_suspect` of them are enough to start looking, and `to_confirm` to be sure.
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


class _Occasions:
    """Blocks that end at one kind of occasion, and how the gauge jumped across each."""

    def __init__(self) -> None:
        self.floors = Floors(to_suspect=3, to_confirm=5)
        self.jumps: deque[tuple[int, float]] = deque(maxlen=32)
        self.began = 0
        self.lowest = float('inf')


class Trend:
    """One gauge's history, in a bounded size."""

    def __init__(self, occasions: Iterable[str] = ()) -> None:
        self._levels = [Floors(to_suspect=4, to_confirm=8) for _ in range(_DOUBLINGS)]
        self._occasions = {name: _Occasions() for name in occasions}
        self._block: list[float] = []
        self._count = 0
        self._previous = 0.0
        self._offset = 0.0

    def add(self, value: float, occasions: Iterable[str] = ()) -> None:
        """Take one iteration's reading. `occasions` happened since the one before."""
        value += self._offset
        for name in occasions if self._count else ():
            occasion = self._occasions[name]
            occasion.jumps.append((self._count, value - self._previous))
            # A block of a reading or two would have no floor to speak of.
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
        """Leave out a change that the watching itself has just caused."""
        self._offset -= change

    def series(self) -> Iterator[Floors]:
        """Every way of cutting blocks that has enough of them to judge."""
        for floors in (*self._levels, *(each.floors for each in self._occasions.values())):
            if floors.closed >= floors.to_suspect:
                yield floors

    def occasions_behind(self, growth: Growth) -> dict[str, float]:
        """The occasions whose jumps account for the growth, with the bytes of a usual jump."""
        behind = {}
        for name, occasion in self._occasions.items():
            jumps = [
                jump for jump in occasion.jumps if jump[0] >= self._count - growth.span - BLOCK
            ]
            if len(jumps) >= 2:
                gap = (jumps[-1][0] - jumps[0][0]) / (len(jumps) - 1)
                jump = median(size for _, size in jumps)
                if gap >= 2 and jump / gap >= 0.6 * growth.rate:
                    behind[name] = jump
        return behind
