"""The processes that train together."""

from __future__ import annotations

from typing import TypeVar

from mmoom.errors import TrainingStopped

Item = TypeVar('Item')


class LostContact(TrainingStopped):
    """Another rank has died or is stuck."""


class Peers:
    """One process alone. Every rank must make the same calls in the same order."""

    rank = 0
    size = 1

    def highest(self, *values: int) -> tuple[int, ...]:
        """Each value's maximum over the ranks. It costs one small vote."""
        return values

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item. Its cost grows with the ranks, so healthy steps don't call it."""
        return [item]
