"""What was found in one split. It counts everything and keeps examples, so its memory is flat."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Container, Hashable, NamedTuple, Sequence

MOST_FILES = 1000
MOST_PICTURES = 24
_MOST_RANKED = 5


class Entry(NamedTuple):
    """`boxes` are upright, the bad ones first. `picture` is the image, if `file` isn't."""

    file: str
    detail: str
    boxes: Sequence[Sequence[float]] = ()
    bad_boxes: int = 0
    picture: str = ''


@dataclass
class Group:
    count: int = 0
    entries: list[Entry] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        self.count += 1
        self._keep(entry)

    def merge(self, other: Group) -> None:
        self.count += other.count
        for entry in other.entries:
            self._keep(entry)

    def discard(self, files: Container[str]) -> None:
        kept = [entry for entry in self.entries if entry.file not in files]
        self.count, self.entries = self.count - len(self.entries) + len(kept), kept

    def _keep(self, entry: Entry) -> None:
        if len(self.entries) < MOST_FILES:
            has_spare_boxes = entry.boxes and len(self.entries) >= MOST_PICTURES
            self.entries.append(entry._replace(boxes=()) if has_spare_boxes else entry)


@dataclass
class Findings:
    """looks: samples by their format or range, of which the rare ones become findings at the end.
    totals: sums over the samples, such as 'samples' and 'with targets'.
    """

    groups: dict[str, Group] = field(default_factory=lambda: defaultdict(Group))
    looks: dict[tuple[str, Hashable], Group] = field(default_factory=lambda: defaultdict(Group))
    ranked: dict[str, list[tuple[int, Entry]]] = field(default_factory=lambda: defaultdict(list))
    totals: Counter[str] = field(default_factory=Counter)

    def add(self, kind: str, entry: Entry) -> None:
        self.groups[kind].add(entry)

    def rank(self, kind: str, score: int, entry: Entry) -> None:
        best = self.ranked[kind]
        if len(best) < _MOST_RANKED or score > best[-1][0]:
            best[:] = heapq.nlargest(_MOST_RANKED, [*best, (score, entry)], key=lambda one: one[0])

    def merge(self, other: Findings) -> None:
        for kind, group in other.groups.items():
            self.groups[kind].merge(group)
        for look, group in other.looks.items():
            self.looks[look].merge(group)
        for kind, best in other.ranked.items():
            for score, entry in best:
                self.rank(kind, score, entry)
        self.totals.update(other.totals)
