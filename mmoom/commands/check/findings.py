"""What was found in one split. It counts everything and keeps examples, so its memory is flat."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Container, Hashable, Iterator, NamedTuple, Sequence

from mmoom.commands.check.kinds import KINDS
from mmoom.commands.failure import describe_error

MOST_FILES = 1000
MOST_PICTURES = 24
_MOST_RANKED = 5
_STANDS_OUT = 1.25  # times the mean


class Unnamed(str):
    """It stands in for the file of a sample that has none."""


class Entry(NamedTuple):
    """`boxes` are upright, the bad ones first. `picture` is the image, if `file` isn't.

    `is_mixed`: the fault may be that of another image in a mosaic.
    `is_of_the_set_up`: the file is sound, and only shows a fault of the config.
    """

    file: str
    detail: str
    boxes: Sequence[Sequence[float]] = ()
    bad_boxes: int = 0
    picture: str = ''
    is_mixed: bool = False
    is_of_the_set_up: bool = False

    @property
    def image(self) -> str:
        return self.picture or self.file

    @property
    def is_traced(self) -> bool:
        return not (self.is_mixed or self.is_of_the_set_up or isinstance(self.image, Unnamed))


@dataclass
class Group:
    """`rest` has the images of the entries beyond the limit."""

    count: int = 0
    entries: list[Entry] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)

    def images(self) -> list[str]:
        return [*(entry.image for entry in self.entries if entry.is_traced), *self.rest]

    def add(self, entry: Entry) -> None:
        self.count += 1
        self._keep(entry)

    def merge(self, other: Group) -> None:
        self.count += other.count
        for entry in other.entries:
            self._keep(entry)
        self.rest += other.rest

    def discard(self, files: Container[str]) -> None:
        before = len(self.entries) + len(self.rest)
        self.entries = [entry for entry in self.entries if entry.file not in files]
        self.rest = [image for image in self.rest if image not in files]
        self.count -= before - len(self.entries) - len(self.rest)

    def _keep(self, entry: Entry) -> None:
        if len(self.entries) < MOST_FILES:
            has_spare_boxes = entry.boxes and len(self.entries) >= MOST_PICTURES
            self.entries.append(entry._replace(boxes=()) if has_spare_boxes else entry)
        elif entry.is_traced:
            self.rest.append(entry.image)


@dataclass
class Findings:
    """looks: samples by their format or range, of which the rare ones become findings at the end.
    totals: sums over the samples, such as 'samples' and 'with targets'.
    seen: the distinct values of something, such as the numbers of 'keypoints'.
    fingerprints, twins: for `Overlap`. A twin is the image of train for a split and its image.
    """

    groups: dict[str, Group] = field(default_factory=lambda: defaultdict(Group))
    looks: dict[tuple[str, Hashable], Group] = field(default_factory=lambda: defaultdict(Group))
    ranked: dict[str, list[tuple[int, Entry]]] = field(default_factory=lambda: defaultdict(list))
    totals: Counter[str] = field(default_factory=Counter)
    fingerprints: dict[Hashable, str] = field(default_factory=dict)
    twins: dict[tuple[str, str], str] = field(default_factory=dict)
    seen: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))

    def add(self, kind: str, entry: Entry) -> None:
        self.groups[kind].add(entry)

    @contextmanager
    def trying(self, part: str) -> Iterator[None]:
        """A failure of one check must not hide what the others find."""
        try:
            yield
        except Exception as error:
            self.add('unchecked', Entry(part, describe_error(error)))

    def rank(self, kind: str, score: int, entry: Entry) -> None:
        self.totals[f'{kind}: sum'] += score
        self.totals[f'{kind}: count'] += 1
        self._keep_if_best(kind, score, entry)

    def standing_out(self, kind: str) -> Group:
        """Where all samples are alike, the first five say nothing."""
        mean = self.totals[f'{kind}: sum'] / self.totals[f'{kind}: count']
        entries = [entry for score, entry in self.ranked[kind] if score >= _STANDS_OUT * mean]
        return Group(len(entries), entries)

    def faulty_images(self) -> set[str]:
        faults = (group for kind, group in self.groups.items() if KINDS[kind].is_fault)
        return {image for group in faults for image in group.images()}

    def drop_consequences(self) -> None:
        """They would send the reader to the wrong fix."""
        for kind in [kind for kind, group in self.groups.items() if group.count]:
            for other in KINDS[kind].explains:
                self.groups.pop(other, None)

    def forget_rest(self) -> None:
        for group in (*self.groups.values(), *self.looks.values()):
            group.rest.clear()

    def merge(self, other: Findings) -> None:
        for kind, group in other.groups.items():
            self.groups[kind].merge(group)
        for look, group in other.looks.items():
            self.looks[look].merge(group)
        for kind, best in other.ranked.items():
            for score, entry in best:
                self._keep_if_best(kind, score, entry)
        self.totals.update(other.totals)
        self.fingerprints.update(other.fingerprints)
        self.twins.update(other.twins)
        for name, values in other.seen.items():
            self.seen[name] |= values

    def _keep_if_best(self, kind: str, score: int, entry: Entry) -> None:
        best = self.ranked[kind]
        if len(best) < _MOST_RANKED or score > best[-1][0]:
            best[:] = heapq.nlargest(_MOST_RANKED, [*best, (score, entry)], key=lambda one: one[0])
