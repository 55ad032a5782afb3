"""Forked workers share the dataset until they read it: reading writes reference counts.

Their resident size doesn't change, and the copying slows down and ends, so no gauge shows it.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping

from mmoom.leaks.detector import MIB
from mmoom.leaks.gauges import Gauges
from mmoom.leaks.holders import Holder
from mmoom.leaks.messages import Finding
from mmoom.leaks.object_sizes import measure_object_sizes
from mmoom.leaks.trend import BLOCK

_SHARED_LINE = re.compile(rb'\nShared_Dirty:\s+(\d+)')
_LEAST_STEP, _LEAST_TOTAL = 2 * MIB, 64 * MIB
# Shorter containers have large items, such as arrays, whose pages stay shared.
_FEWEST_RECORDS = 100
# The kernel walks a worker's pages to answer, so those of later epochs are left alone.
_MOST_WORKERS = 64


class CopiedRecords:
    """Call `review` every BLOCK iterations. A worker is read each time that its age doubles."""

    def __init__(self, gauges: Gauges, roots: Callable[[], Mapping[str, Any]]) -> None:
        self._gauges, self._roots = gauges, roots
        self._ages: dict[int, int] = {}
        self._shared: dict[int, list[int]] = {}
        self._records: Holder | None = None
        self._is_done = False

    def review(self) -> list[Finding]:
        if self._is_done:
            return []
        pids = [pid for pid in self._gauges.workers.pids if self._read_if_due(pid)]
        if not (copying := [pid for pid in pids if _keeps_falling(self._shared[pid])]):
            return []
        copied = [self._shared[pid][0] - self._shared[pid][-1] for pid in copying]
        if sum(copied) < _LEAST_TOTAL:
            return []
        records = self._records = self._records or _largest_container(self._roots())
        # Garbage collection in a worker copies other objects too, which no user can help.
        if records is None or records.grown * len(pids) < _LEAST_TOTAL:
            self._is_done = True
            return []
        if (total := sum(min(size, records.grown) for size in copied)) < _LEAST_TOTAL:
            return []
        self._is_done = True
        rate = total / (BLOCK * max(self._ages[pid] - 1 for pid in copying))
        place, room = 'in the dataloader workers', self._gauges.room('workers')
        return [Finding('copies', 'workers', place, rate, room, holders=[records])]

    def _read_if_due(self, pid: int) -> bool:
        if pid not in self._ages and len(self._ages) >= _MOST_WORKERS:
            return False
        age = self._ages[pid] = self._ages.get(pid, 0) + 1
        if age & (age - 1) or (shared := shared_bytes(pid)) is None:
            return False
        self._shared.setdefault(pid, []).append(shared)
        return True


def shared_bytes(pid: int) -> int | None:
    """The written pages that a process still shares with another. Only Linux tells."""
    for name in ('smaps_rollup', 'smaps'):
        with suppress(OSError):
            sizes = _SHARED_LINE.findall(Path(f'/proc/{pid}/{name}').read_bytes())
            return sum(map(int, sizes)) << 10 if sizes else None
    return None


def _keeps_falling(shared: list[int]) -> bool:
    """One large drop is a garbage collection, or memory that the parent has freed."""
    drops = [before - after for before, after in zip(shared, shared[1:])][-2:]
    return len(drops) == 2 and min(drops) >= max(_LEAST_STEP, max(drops) / 16)


def _largest_container(roots: Mapping[str, Any]) -> Holder | None:
    """Of the datasets' containers of Python objects. `grown` is what each worker may copy."""
    datasets = {name: root for name, root in roots.items() if name.endswith('dataset')}
    holders = [
        Holder(path, entry.kind, entry.host, keeps_graphs=False, bounded=True)
        for path, entry in measure_object_sizes(datasets).entries.items()
        if path.startswith(tuple(datasets)) and entry.length >= _FEWEST_RECORDS
    ]
    return max(holders, key=lambda holder: holder.grown, default=None)
