"""Name what piles up within one evaluation, before memory runs out. Each rank watches alone."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import torch

from mmoom.events.journal import Journal
from mmoom.leaks.holders import growing_holders
from mmoom.leaks.object_sizes import ObjectSizes, measure_object_sizes
from mmoom.memory.cuda import CudaMemory
from mmoom.memory.host_limits import HostLimits
from mmoom.memory.process import footprint
from mmoom.utils.units import format_bytes

# The first batches also load kernels and start workers.
_SETTLING = 2
# Growth counts once it has taken this share of the room.
_NOTICEABLE = 0.05
# At the end the results are gathered, which copies them.
_COPIES = 2
_ADVICE = 'Keep only what the metric needs, such as counts, or write the results to disk.'


class _Search(NamedTuple):
    sizes: ObjectSizes
    batch: int
    free: int
    due: int


class ResultsWatch:
    """For one memory, 'host' or 'device', and one evaluation of so many `batches`."""

    def __init__(
        self,
        memory: str,
        device: torch.device,
        batches: int,
        roots: Callable[[], Mapping[str, Any]],
        journal: Journal,
    ) -> None:
        self._memory, self._batches, self._roots, self._journal = memory, batches, roots, journal
        self._cuda = CudaMemory(device.index) if memory == 'device' else None
        self._limits = HostLimits()
        self._start: tuple[int, int] | None = None  # a batch, and the bytes that were free after it
        self._search: _Search | None = None
        self._has_reported = False

    def after_batch(self, batch: int) -> None:
        if self._has_reported or batch < _SETTLING:
            return
        free = self._free()
        first, room = self._start = self._start or (batch, free)
        if self._search is not None:
            if batch >= self._search.due:
                self._compare(self._search, batch, free)
        elif room - free > _NOTICEABLE * room > 0:
            rate = (room - free) / (batch - first)
            if _COPIES * rate * (self._batches - first) > room:
                wait = max(1, min(int(free / rate), self._batches - batch) // 8)
                sizes = measure_object_sizes(self._roots())
                self._search = _Search(sizes, batch, self._free(), batch + wait)

    def _free(self) -> int:
        if self._cuda is not None:
            return self._cuda.capacity() - self._cuda.counters().allocated
        return self._limits.tightest(footprint()).free

    def _compare(self, before: _Search, batch: int, free: int) -> None:
        """Other processes take memory too, so only a holder's own growth is reported."""
        after = measure_object_sizes(self._roots())
        holders = growing_holders(before.sizes, after, self._memory, before.free - free)
        self._search, self._start = None, (batch, self._free())
        rate = holders[0].grown / (batch - before.batch) if holders else 0
        if not rate or _COPIES * rate * self._batches <= before.free:
            return
        self._has_reported, holder, left = True, holders[0].path, self._batches - batch
        end = batch + int(max(free, 0) / rate)
        outlook = f'Gathering them at the end may need more than the {format_bytes(free)} left.'
        if end <= self._batches:
            outlook = f'Memory runs out near batch {end:,} of {self._batches:,}.'
        place = 'on the GPU' if self._cuda else 'in host memory'
        message = (
            f'Results pile up in this evaluation: `{holder}` grows by {format_bytes(rate)} a batch '
            f'{place}, with {left:,} batches to go. {outlook} {_ADVICE}'
        )
        details: dict[str, Any] = dict(gauge=self._memory, rate=round(rate), holder=holder)
        details.update(cause='results', per=['batch'], ranks=[self._journal.rank])
        self._journal.record('leak', 'report', message, **details)
