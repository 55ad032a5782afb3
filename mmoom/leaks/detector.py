"""Detect leaks: on steady growth, measure object sizes, wait, and measure again to compare."""

from __future__ import annotations

import gc
from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple

from mmoom.leaks.gauges import Gauges
from mmoom.leaks.holders import Holder, growing_holders
from mmoom.leaks.messages import Finding
from mmoom.leaks.object_sizes import ObjectSizes, measure_object_sizes
from mmoom.leaks.trend import BLOCK, Floors, Growth, Trend
from mmoom.memory.garbage import collect_garbage

MIB = 2**20
OCCASIONS = ('epoch', 'validation', 'skipped batch')
# Optimizer state, kernels and caches appear in the first iterations.
_WARM_UP_ITERATIONS = BLOCK
# Bytes per iteration. Slower growth is normal: the history of logged values grows, for example.
_MIN_RATE = 4 * 2**10
# Kernel caches and malloc's free lists also grow for a while, and no Python object holds them.
# So growth with no holder is reported only after this many iterations and bytes.
_NO_HOLDER_SPAN, _NO_HOLDER_RISE = 500, 128 * MIB
# Objects in workers can't be searched, but growth at this rate is too fast to be warm-up.
_FAST_WORKER_RATE = MIB / 4
_MAX_COOLDOWN = 512  # blocks


class _Gauge(NamedTuple):
    memory: str  # gauges of the same memory see the same leak
    least_rise: int
    exact: bool  # if False, the gauge is noisy, and only its highest floor so far counts


_GAUGES = {
    'device': _Gauge('device', 3 * MIB, exact=True),
    'heap': _Gauge('host', 3 * MIB, exact=True),
    'shared': _Gauge('host', 8 * MIB, exact=False),
    'resident': _Gauge('host', 8 * MIB, exact=False),
    'workers': _Gauge('workers', 8 * MIB, exact=False),
}


class _Suspicion(NamedTuple):
    gauge: str
    rate: float
    closed: int  # the number of blocks in its series when the growth was first suspected
    sizes: ObjectSizes | None
    sizes_iteration: int


class _Dismissal(NamedTuple):
    rate: float = 0.0
    cooldown: int = 2  # blocks to wait before similar growth is suspected again
    closed: int = -2


class Detector:
    """Call `add` every iteration, and `review` every BLOCK iterations.

    `ranks` is the number of training processes. All of them may leak into one machine's memory.
    """

    def __init__(
        self,
        gauges: Gauges,
        roots: Callable[[], Mapping[str, Any]],
        bounded_types: tuple[type, ...] = (),
        ranks: int = 1,
    ) -> None:
        self._ranks = ranks
        self._gauges, self._roots, self._bounded_types = gauges, roots, bounded_types
        self._trends = {name: Trend(OCCASIONS) for name in (*_GAUGES, 'host')}
        self._count = 0
        self._reading: Mapping[str, int] = {}
        self._worker_pids: frozenset[int] = frozenset()
        self._suspicions: dict[Floors, _Suspicion] = {}
        self._checked_blocks: dict[Floors, int] = {}
        self._reported: dict[str, float] = {}
        self._dismissed: dict[Floors, _Dismissal] = {}
        self._latest_sizes: tuple[int, ObjectSizes] | None = None
        self._garbage: tuple[str, float] | None = None  # a gauge, and the level to collect at

    def add(self, reading: Mapping[str, int], occasions: Collection[str] = ()) -> None:
        self._count += 1
        self._reading = reading
        if self._count > _WARM_UP_ITERATIONS:
            for name in reading.keys() & self._trends.keys():
                self._trends[name].add(reading[name], occasions)

    def review(self, iteration: int) -> list[Finding]:
        if self._count == _WARM_UP_ITERATIONS:
            gc.collect()  # Otherwise start-up garbage is freed later, and lowers the floor.
        self._reset_for_new_workers()
        self._collect_garbage_if_due()
        findings = []
        for name, gauge in _GAUGES.items():
            for floors in self._trends[name].series():
                if self._checked_blocks.get(floors) == floors.closed:
                    continue
                self._checked_blocks[floors] = floors.closed
                if floors in self._suspicions:
                    findings += self._confirm_or_dismiss(floors, iteration)
                elif gauge.exact or floors.at_record:
                    growth = floors.growth(floors.to_suspect, gauge.least_rise)
                    if growth and self._is_new_growth(name, floors, growth):
                        self._suspect(name, floors, growth, iteration)
        return findings

    def host_growth(self) -> Growth | None:
        """The fastest steady growth of host memory, confirmed or not, from any process."""
        growths = (self._growth_of(name) for name in self._trends if name != 'device')
        return max(filter(None, growths), default=None)

    def has_own_host_growth(self) -> bool:
        """Is it in this process or its workers, so that a restart would free it?"""
        return any(self._growth_of(name) for name in _GAUGES if name != 'device')

    def device_leak_rate(self) -> float:
        """That of a confirmed leak which still goes on, or 0."""
        growth = self._growth_of('device') if 'device' in self._reported else None
        return growth.rate if growth else 0.0

    def _growth_of(self, name: str) -> Growth | None:
        least_rise = _GAUGES.get(name, _GAUGES['resident']).least_rise
        growths = (each.growth(each.to_suspect, least_rise) for each in self._trends[name].series())
        return min(filter(None, growths), key=lambda growth: growth.span, default=None)

    def _reset_for_new_workers(self) -> None:
        """New workers start with fresh memory, so the readings of the old ones no longer apply."""
        if self._gauges.workers.pids != self._worker_pids:
            self._worker_pids = self._gauges.workers.pids
            for floors in self._trends['workers'].series():
                for notes in (self._suspicions, self._checked_blocks, self._dismissed):
                    notes.pop(floors, None)
            self._trends['workers'] = Trend(OCCASIONS)

    def _is_new_growth(self, name: str, floors: Floors, growth: Growth) -> bool:
        known = self._reported.get(_GAUGES[name].memory, 0.0)
        dismissal = self._dismissed.get(floors, _Dismissal())
        if floors.closed < dismissal.closed + dismissal.cooldown:
            known = max(known, dismissal.rate)
        return growth.rate >= max(_MIN_RATE, 2 * known)

    def _suspect(self, name: str, floors: Floors, growth: Growth, iteration: int) -> None:
        taken, sizes = iteration, None
        if name != 'workers':
            if self._latest_sizes and iteration - self._latest_sizes[0] <= growth.span // 3:
                taken, sizes = self._latest_sizes
            else:
                with self._excluded_from_trends():
                    gc.collect()  # so that garbage found later is known to be new
                    sizes = self._object_sizes(iteration)
        self._suspicions[floors] = _Suspicion(name, growth.rate, floors.closed, sizes, taken)

    def _confirm_or_dismiss(self, floors: Floors, iteration: int) -> list[Finding]:
        suspicion = self._suspicions[floors]
        name = suspicion.gauge
        blocks = floors.to_suspect + floors.closed - suspicion.closed
        growth = floors.growth(min(blocks, floors.to_confirm), _GAUGES[name].least_rise)
        urgent = growth is not None and self._gauges.room(name).free < 2 * growth.rate * growth.span
        if blocks < floors.to_confirm and not urgent:
            return []
        del self._suspicions[floors]
        if growth is not None and not self._is_new_growth(name, floors, growth):
            return []
        finding = growth and self._explain(suspicion, growth, iteration, urgent)
        if not growth or not finding:
            if suspicion.sizes is not None:
                # Each search that finds nothing doubles the wait before the next one.
                wait = min(2 * self._dismissed.get(floors, _Dismissal()).cooldown, _MAX_COOLDOWN)
                self._dismissed[floors] = _Dismissal(suspicion.rate, wait, floors.closed)
            return []
        self._reported[_GAUGES[name].memory] = growth.rate
        finding.occasions = self._trends[name].occasions_behind(growth)
        if finding.cause != 'garbage':
            finding.runs_out_at = self._forecast(finding, iteration)
        return [finding]

    def _explain(
        self, suspicion: _Suspicion, growth: Growth, iteration: int, urgent: bool
    ) -> Finding | None:
        """None if the growth is harmless, or if it is too early to tell."""
        name = suspicion.gauge
        place = {
            'device': f'on {self._gauges.device_name}',
            'shared': 'in shared memory',
            'workers': 'in the dataloader workers',
        }.get(name, 'in host memory')
        finding = Finding('unknown', name, place, growth.rate, self._gauges.room(name))
        finding.may_be_cudnn = name in ('heap', 'resident') and 'device' in self._reading
        lasting = growth.span >= _NO_HOLDER_SPAN and growth.rate * growth.span >= _NO_HOLDER_RISE
        if suspicion.sizes is None:
            finding.cause = 'workers'
            fast = growth.rate >= _FAST_WORKER_RATE and growth.span >= 7 * BLOCK
            return finding if fast or lasting or urgent else None

        rise = growth.rate * (iteration - suspicion.sizes_iteration)
        with self._excluded_from_trends() as before:
            finding.garbage_type = collect_garbage().owner
            level = self._gauges.read(everything=True)[name]
            if finding.garbage_type and before[name] - level >= rise / 2:
                finding.cause = 'garbage'
                self._garbage = name, level + rise
                return finding
            sizes = self._object_sizes(iteration)
        memory = _GAUGES[name].memory
        holders = growing_holders(suspicion.sizes, sizes, memory, rise)
        # When memory is about to run out, holders with a size limit are reported too.
        bounded = [] if urgent else [holder for holder in holders if holder.bounded]
        unbounded_rise = rise - sum(holder.grown for holder in bounded)
        finding.holders = _significant_holders([one for one in holders if one not in bounded], rise)
        if finding.holders:
            finding.cause = 'graph' if finding.holders[0].keeps_graphs else 'holder'
            named_rise = sum(holder.grown for holder in finding.holders)
            finding.rate *= min(1.0, max(unbounded_rise, named_rise, rise / 10) / rise)
            return finding
        if unbounded_rise < rise / 2 or any(holder.keeps_graphs for holder in bounded):
            return None
        return finding if name == 'device' or lasting or urgent else None

    def _forecast(self, finding: Finding, iteration: int) -> int:
        rate = finding.rate
        # Usually every rank on a machine has the leak, and they share the host memory.
        together = self._growth_of('host') if finding.gauge != 'device' else None
        if together is not None:
            rate *= max(1, min(self._ranks, round(together.rate / rate)))
        return iteration + int(max(0, finding.room.free) / rate)

    def _object_sizes(self, iteration: int) -> ObjectSizes:
        if self._latest_sizes is None or self._latest_sizes[0] != iteration:
            self._latest_sizes = iteration, measure_object_sizes(self._roots(), self._bounded_types)
        return self._latest_sizes[1]

    def _collect_garbage_if_due(self) -> None:
        if self._garbage is not None and self._reading[self._garbage[0]] > self._garbage[1]:
            name = self._garbage[0]
            gc.collect()
            # The margin keeps collections rare, even if something else has started to grow.
            self._garbage = name, self._gauges.read(everything=True)[name] + 64 * MIB

    @contextmanager
    def _excluded_from_trends(self) -> Iterator[Mapping[str, int]]:
        """Memory that garbage collection frees, or a search allocates, must not affect trends."""
        before = self._gauges.read(everything=True)
        try:
            yield before
        finally:
            self._gauges.overlook_host_peak()
            after = self._gauges.read(everything=True)
            for name in before.keys() & self._trends.keys() - {'workers'}:
                self._trends[name].overlook(after[name] - before[name])


def _significant_holders(holders: list[Holder], rise: float) -> list[Holder]:
    """The large holders, if the total explains enough of the rise, and all that keep graphs."""
    total = sum(holder.grown for holder in holders)
    if total < rise / 4:
        return [holder for holder in holders if holder.keeps_graphs]
    largest = max(holder.grown for holder in holders)
    return [holder for holder in holders if holder.keeps_graphs or holder.grown >= largest / 10]
