"""From readings to findings: suspect growth, take a sizes, wait, confirm, and compare."""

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
_WARM_UP = BLOCK
# Bytes an iteration. Slower growth is bookkeeping, such as the history of logged values.
_LEAST_RATE = 4 * 2**10
# Kernel caches and malloc's free lists grow for a while too, and have no holder to show. So growth
# without one is reported only once it has gone on for this long and this far.
_UNNAMED_SPAN, _UNNAMED_RISE = 500, 128 * MIB
# Workers can't be searched, but this pace is too much for warm-up.
_FAST_WORKER_RATE = MIB / 4
_LONGEST_REST = 512  # blocks


class _Gauge(NamedTuple):
    memory: str  # gauges of the same memory see the same leak
    least_rise: int
    exact: bool  # if not, it wanders, and only a floor higher than ever counts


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
    closed: int  # how many blocks its series had
    sizes: ObjectSizes | None
    sizes_iteration: int


class _Dismissal(NamedTuple):
    rate: float = 0.0
    rest: int = 2  # blocks to wait before growth like it is suspected again
    closed: int = -2


class Detector:
    """Call `add` every iteration, and `review` after every BLOCK of them.

    `ranks` is how many processes train together, and so may leak into one machine's memory.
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
        self._judged: dict[Floors, int] = {}
        self._reported: dict[str, float] = {}
        self._dismissed: dict[Floors, _Dismissal] = {}
        self._latest_sizes: tuple[int, ObjectSizes] | None = None
        self._garbage: tuple[str, float] | None = None  # a gauge, and the level to collect at

    def add(self, reading: Mapping[str, int], occasions: Collection[str] = ()) -> None:
        self._count += 1
        self._reading = reading
        if self._count <= _WARM_UP:
            return
        for name, trend in self._trends.items():
            if name in reading:
                trend.add(reading[name], occasions)

    def review(self, iteration: int) -> list[Finding]:
        if self._count == _WARM_UP:
            gc.collect()  # Start-up's garbage would otherwise make the floor drop at some point.
        self._follow_workers()
        self._keep_collecting()
        findings = []
        for name, gauge in _GAUGES.items():
            for floors in self._trends[name].series():
                if self._judged.get(floors) == floors.closed:
                    continue
                self._judged[floors] = floors.closed
                if floors in self._suspicions:
                    findings += self._follow_up(floors, iteration)
                elif gauge.exact or floors.at_record:
                    growth = floors.growth(floors.to_suspect, gauge.least_rise)
                    if growth and self._is_news(name, floors, growth):
                        self._suspect(name, floors, growth, iteration)
        return findings

    def host_growth(self) -> Growth | None:
        """The fastest steady growth of host memory, confirmed or not, and whoever causes it."""
        growths = (self._growth_of(name) for name in self._trends if name != 'device')
        return max(filter(None, growths), default=None)

    def _growth_of(self, name: str) -> Growth | None:
        least_rise = _GAUGES.get(name, _GAUGES['resident']).least_rise
        growths = (each.growth(each.to_suspect, least_rise) for each in self._trends[name].series())
        return min(filter(None, growths), key=lambda growth: growth.span, default=None)

    def _follow_workers(self) -> None:
        """New workers start from nothing, so what the old ones held is no evidence."""
        if self._gauges.workers.pids != self._worker_pids:
            self._worker_pids = self._gauges.workers.pids
            for floors in self._trends['workers'].series():
                for notes in (self._suspicions, self._judged, self._dismissed):
                    notes.pop(floors, None)
            self._trends['workers'] = Trend(OCCASIONS)

    def _is_news(self, name: str, floors: Floors, growth: Growth) -> bool:
        known = self._reported.get(_GAUGES[name].memory, 0.0)
        dismissal = self._dismissed.get(floors, _Dismissal())
        if floors.closed < dismissal.closed + dismissal.rest:
            known = max(known, dismissal.rate)
        return growth.rate >= max(_LEAST_RATE, 2 * known)

    def _suspect(self, name: str, floors: Floors, growth: Growth, iteration: int) -> None:
        taken, sizes = iteration, None
        if name != 'workers':
            if self._latest_sizes and iteration - self._latest_sizes[0] <= growth.span // 3:
                taken, sizes = self._latest_sizes
            else:
                with self._unwatched():
                    gc.collect()  # so that garbage found later is known to be new
                    sizes = self._object_sizes(iteration)
        self._suspicions[floors] = _Suspicion(name, growth.rate, floors.closed, sizes, taken)

    def _follow_up(self, floors: Floors, iteration: int) -> list[Finding]:
        suspicion = self._suspicions[floors]
        name = suspicion.gauge
        blocks = floors.to_suspect + floors.closed - suspicion.closed
        growth = floors.growth(min(blocks, floors.to_confirm), _GAUGES[name].least_rise)
        urgent = growth is not None and self._gauges.room(name).free < 2 * growth.rate * growth.span
        if blocks < floors.to_confirm and not urgent:
            return []
        del self._suspicions[floors]
        if growth is not None and not self._is_news(name, floors, growth):
            return []
        finding = growth and self._explain(suspicion, growth, iteration, urgent)
        if not growth or not finding:
            if suspicion.sizes is not None:
                # Each search that comes to nothing doubles the wait for the next.
                rest = min(2 * self._dismissed.get(floors, _Dismissal()).rest, _LONGEST_REST)
                self._dismissed[floors] = _Dismissal(suspicion.rate, rest, floors.closed)
            return []
        self._reported[_GAUGES[name].memory] = growth.rate
        finding.occasions = self._trends[name].occasions_behind(growth)
        if finding.cause != 'garbage':
            finding.runs_out_at = self._forecast(finding, iteration)
        return [finding]

    def _explain(
        self, suspicion: _Suspicion, growth: Growth, iteration: int, urgent: bool
    ) -> Finding | None:
        """None if the growth has an innocent explanation, or may yet turn out to have one."""
        name = suspicion.gauge
        place = {
            'device': f'on {self._gauges.device_name}',
            'shared': 'in shared memory',
            'workers': 'in the dataloader workers',
        }.get(name, 'in host memory')
        finding = Finding('unknown', name, place, growth.rate, self._gauges.room(name))
        finding.may_be_cudnn = name in ('heap', 'resident') and 'device' in self._reading
        lasting = growth.span >= _UNNAMED_SPAN and growth.rate * growth.span >= _UNNAMED_RISE
        if suspicion.sizes is None:
            finding.cause = 'workers'
            fast = growth.rate >= _FAST_WORKER_RATE and growth.span >= 7 * BLOCK
            return finding if fast or lasting or urgent else None

        rise = growth.rate * (iteration - suspicion.sizes_iteration)
        with self._unwatched() as before:
            finding.garbage_type = collect_garbage().owner
            level = self._gauges.read(everything=True)[name]
            if finding.garbage_type and before[name] - level >= rise / 2:
                finding.cause = 'garbage'
                self._garbage = name, level + rise
                return finding
            sizes = self._object_sizes(iteration)
        memory = _GAUGES[name].memory
        holders = growing_holders(suspicion.sizes, sizes, memory, rise)
        # A bound is no comfort when memory is about to run out.
        bounded = [] if urgent else [holder for holder in holders if holder.bounded]
        unbounded_rise = rise - sum(holder.grown for holder in bounded)
        finding.holders = _worth_naming([one for one in holders if one not in bounded], rise)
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
        # The ranks on one machine usually all leak, and into the same memory.
        together = self._growth_of('host') if finding.gauge != 'device' else None
        if together is not None:
            rate *= max(1, min(self._ranks, round(together.rate / rate)))
        return iteration + int(max(0, finding.room.free) / rate)

    def _object_sizes(self, iteration: int) -> ObjectSizes:
        if self._latest_sizes is None or self._latest_sizes[0] != iteration:
            self._latest_sizes = iteration, measure_object_sizes(self._roots(), self._bounded_types)
        return self._latest_sizes[1]

    def _keep_collecting(self) -> None:
        if self._garbage is not None and self._reading[self._garbage[0]] > self._garbage[1]:
            name = self._garbage[0]
            gc.collect()
            # The allowance keeps collections rare, also if something else has begun to grow.
            self._garbage = name, self._gauges.read(everything=True)[name] + 64 * MIB

    @contextmanager
    def _unwatched(self) -> Iterator[Mapping[str, int]]:
        """Keep what a collection frees and a search takes out of the trends."""
        before = self._gauges.read(everything=True)
        try:
            yield before
        finally:
            self._gauges.overlook_host_peak()
            after = self._gauges.read(everything=True)
            for name in before.keys() & self._trends.keys() - {'workers'}:
                self._trends[name].overlook(after[name] - before[name])


def _worth_naming(holders: list[Holder], rise: float) -> list[Holder]:
    """The holders, if together they account for enough of the rise, without the trifling ones."""
    total = sum(holder.grown for holder in holders)
    if total < rise / 4:
        return [holder for holder in holders if holder.keeps_graphs]
    largest = max(holder.grown for holder in holders)
    return [holder for holder in holders if holder.keeps_graphs or holder.grown >= largest / 10]
