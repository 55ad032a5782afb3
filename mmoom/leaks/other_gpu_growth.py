"""GPU memory growth that looks like a leak in a monitor, although no tensors accumulate."""

from __future__ import annotations

from typing import Mapping

from mmoom.leaks.gauges import Gauges
from mmoom.leaks.messages import Finding
from mmoom.leaks.trend import BLOCK, Trend

_MIN_RISE = 128 * 2**20
_GAUGE_OF = dict(peak='device_peak', fragmentation='device_reserved', neighbour='device_others')


class OtherGpuGrowth:
    """Each cause is reported once, and only if it may make the run fail."""

    def __init__(self, gauges: Gauges, last_iteration: int | None) -> None:
        self._gauges, self._last_iteration = gauges, last_iteration
        self._trends = {cause: Trend() for cause in _GAUGE_OF}
        self._count = 0
        self._peak = self._others = 0
        self._lowest_others = float('inf')

    def add(self, reading: Mapping[str, int]) -> None:
        self._count += 1
        if 'device' not in reading or self._count <= BLOCK:
            return
        self._others = reading['device_others']
        self._lowest_others = min(self._lowest_others, self._others)
        # Use the highest peak so far, because multi-scale training mixes small and large inputs.
        self._peak = max(self._peak, reading['device_peak'] - reading['device'])
        unused = reading['device_reserved'] - reading['device'] - self._peak
        values = dict(peak=self._peak, fragmentation=unused, neighbour=self._others)
        for cause, trend in self._trends.items():
            trend.add(values[cause])

    def review(self, iteration: int) -> list[Finding]:
        findings = [found for cause in self._trends for found in self._check(cause, iteration)]
        for finding in findings:
            del self._trends[finding.cause]
        return findings

    def _check(self, cause: str, iteration: int) -> list[Finding]:
        series = self._trends[cause].series()
        growths = (floors.growth(floors.to_confirm, _MIN_RISE) for floors in series)
        growth = next(filter(None, growths), None)
        jump = self._others - self._lowest_others if cause == 'neighbour' else 0
        if growth is None and jump < _MIN_RISE:
            return []
        gauge = _GAUGE_OF[cause]
        room = self._gauges.room(gauge)
        finding = Finding(cause, gauge, f'on {self._gauges.device_name}', 0.0, room)
        if growth is None:
            # Another process usually allocates at once. Report it if it took most free memory.
            return [finding] if room.free < jump else []
        finding.rate = growth.rate
        finding.runs_out_at = iteration + int(max(0, room.free) / growth.rate)
        in_time = self._last_iteration is None or finding.runs_out_at <= self._last_iteration
        return [finding] if in_time else []
