"""Which attribute paths grew between two measurements of the objects."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from mmoom.leaks.object_sizes import Entry, ObjectSizes


class Holder(NamedTuple):
    path: str
    kind: str
    grown: float  # bytes, not counting what a graph holds
    keeps_graphs: bool
    bounded: bool


def growing_holders(
    before: ObjectSizes, after: ObjectSizes, memory: str, rise: float
) -> list[Holder]:
    """The innermost paths that grew in `memory` ('host' or 'device'), the likeliest first.

    `rise` is how many bytes the gauge rose between the two.
    """
    grown: Counter[str] = Counter()
    nodes: Counter[str] = Counter()
    common = [path for path in after.entries if path in before.entries]
    for path in common:
        old, new = before.entries[path], after.entries[path]
        more_bytes, more_nodes = getattr(new, memory) - getattr(old, memory), new.graph - old.graph
        grown[path] += more_bytes
        nodes[path] += int(more_nodes)
        # An existing member's growth counts for that member. New members count for the container.
        if new.parent is not None:
            grown[new.parent] -= more_bytes
            nodes[new.parent] -= int(more_nodes)

    holders = []
    for path in common:
        old, new = before.entries[path], after.entries[path]
        longer = new.length > old.length
        # An attribute that keeps the last batch changes size with it, which is not a leak.
        bigger = grown[path] > 0 and (longer or (old.complete and grown[path] >= rise / 2))
        keeps_graphs = new.endless_graph or _gained_graphs(old, new, nodes[path])
        if bigger or keeps_graphs:
            holders.append(Holder(path, new.kind, max(0, grown[path]), keeps_graphs, new.bounded))
    # A graph's size is unknown, so assume that it holds the bytes that no holder explains.
    unexplained = max(0.0, rise - sum(holder.grown for holder in holders))
    return sorted(holders, key=lambda one: -(one.grown + one.keeps_graphs * unexplained))


def _gained_graphs(old: Entry, new: Entry, more_nodes: int) -> bool:
    if new.length > old.length:
        return more_nodes > 0
    return old.complete and old.graph > 0 and more_nodes >= old.graph / 4
