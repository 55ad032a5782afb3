"""Remember which level of rescue each size of batch needs. Level 0 is the stock step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, NamedTuple

# A level is used this many times before a lighter one is tried. Each failure doubles the wait.
_FIRST_WAIT = 4
_LONGEST_WAIT = 256


class Load(NamedTuple):
    """A batch's size in coarse steps: 19% in pixels, and a doubling in instances."""

    pixels: int
    instances: int

    @classmethod
    def of(cls, samples: Iterable[tuple[int, int]]) -> Load:
        """From each sample's pixels and instances. Batches are padded to their largest image."""
        pixels, instances = zip(*samples)
        return cls(round(4 * math.log2(1 + max(pixels) * len(pixels))), sum(instances).bit_length())

    def within(self, other: Load) -> bool:
        return self.pixels <= other.pixels and self.instances <= other.instances


@dataclass
class _Entry:
    level: int
    wait: int = _FIRST_WAIT
    uses: int = 0


class PlanCache:
    def __init__(self, rows: Iterable[list[int]] = ()) -> None:
        self._entries = {Load(*row[:2]): _Entry(*row[2:]) for row in rows}

    def rows(self) -> list[list[int]]:
        """Plain data, which the constructor takes back."""
        return [[*load, e.level, e.wait, e.uses] for load, e in self._entries.items()]

    def needed(self, load: Load) -> int:
        """What this load last needed, or else the most that a lighter one did."""
        if load in self._entries:
            return self._entries[load].level
        return max((e.level for key, e in self._entries.items() if key.within(load)), default=0)

    def is_due(self, load: Load) -> bool:
        """Is it time to see whether memory has come back?"""
        entry = self._entries.get(load)
        return entry is not None and entry.level > 0 and entry.uses >= entry.wait

    def record(self, load: Load, level: int) -> None:
        """This load has just run at this level."""
        was_due = self.is_due(load)
        entry = self._entries.setdefault(load, _Entry(level))
        if level < entry.level:  # memory came back, so the other loads may gain too
            for other in self._entries.values():
                other.wait, other.uses = _FIRST_WAIT, _FIRST_WAIT
        elif was_due:
            entry.wait, entry.uses = min(2 * entry.wait, _LONGEST_WAIT), 0
        entry.level = level
        entry.uses += 1
        for key, other in self._entries.items():
            if key.within(load):
                other.level = min(other.level, level)
