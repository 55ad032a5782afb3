"""Name what piles up within one evaluation, before memory runs out. Each rank watches alone."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import torch

from mmoom.events.journal import Journal
from mmoom.leaks.holders import growing_holders
from mmoom.leaks.object_sizes import ObjectSizes, measure_object_sizes
from mmoom.memory.budget import Budget, CudaBudget, MeteredBudget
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


class Space(NamedTuple):
    """Room that results may fill. `memory` is 'host' or 'device'."""

    memory: str
    place: str
    free: Callable[[], int]
    copies: int = _COPIES


def spaces_for(device: torch.device, budget: Budget | None) -> list[Space]:
    """`budget` is the one that the batches run under, with any `memory_limit`."""
    limits = HostLimits()
    spaces = [Space('host', 'in host memory', lambda: limits.tightest(footprint()).free)]
    if device.type == 'cuda':
        card = budget or CudaBudget(device, None)
        spaces.append(Space('device', 'on the GPU', lambda: card.capacity() - card.in_use()))
    elif isinstance(budget, MeteredBudget):
        memory = 'host' if device.type == 'cpu' else 'device'
        # Results are gathered outside the limit.
        spaces.append(Space(memory, 'under memory_limit', _BesideABatch(budget), copies=1))
    return spaces


class _BesideABatch:
    """The bytes under a limit that even the lightest batch so far doesn't need."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._resting, self._needs = budget.begin_measuring(), budget.capacity()

    def __call__(self) -> int:
        if (needed := self._budget.peak() - self._resting) > 0:
            self._needs = min(self._needs, needed)
        self._resting = self._budget.begin_measuring()
        return self._budget.capacity() - self._resting - self._needs


class _Search(NamedTuple):
    sizes: ObjectSizes
    batch: int
    free: int
    due: int
    rate: float


class ResultsWatch:
    """For one evaluation of so many `batches`."""

    def __init__(
        self, space: Space, batches: int, roots: Callable[[], Mapping[str, Any]], journal: Journal
    ) -> None:
        self._space, self._batches, self._roots, self._journal = space, batches, roots, journal
        self._memory, self._free, self._copies = space.memory, space.free, space.copies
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
            if self._copies * rate * (self._batches - first) > room:
                wait = max(1, min(int(free / rate), self._batches - batch) // 8)
                sizes = measure_object_sizes(self._roots())
                self._search = _Search(sizes, batch, self._free(), batch + wait, rate)

    def _compare(self, before: _Search, batch: int, free: int) -> None:
        """Other processes take memory too, so only a holder's own growth is reported."""
        after = measure_object_sizes(self._roots())
        holders = growing_holders(before.sizes, after, self._memory, before.free - free)
        self._search, self._start = None, (batch, self._free())
        rate = holders[0].grown / (batch - before.batch) if holders else 0
        if self._copies == 1:  # the limit doesn't count targets that came from the loader
            rate = min(rate, before.rate)
        # Results so far are in use already, but their copies are yet to be made.
        if not rate or rate * (self._copies * self._batches - before.batch) <= before.free:
            return
        self._has_reported, holder, left = True, holders[0].path, self._batches - batch
        end = batch + int(max(free, 0) / rate)
        outlook = f'Gathering them at the end may need more than the {format_bytes(free)} left.'
        if end <= self._batches or self._copies == 1:
            outlook = f'Memory runs out near batch {end:,} of {self._batches:,}.'
        message = (
            f'Results pile up in this evaluation: `{holder}` grows by {format_bytes(rate)} a batch '
            f'{self._space.place}, with {left:,} batches to go. {outlook} {_ADVICE}'
        )
        details: dict[str, Any] = dict(gauge=self._memory, rate=round(rate), holder=holder)
        details.update(cause='results', per=['batch'], ranks=[self._journal.rank])
        self._journal.record('leak', 'report', message, **details)
