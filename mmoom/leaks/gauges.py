"""Read the memory gauges. Those that are slow to read are read less often."""

from __future__ import annotations

import time
from collections import deque

import torch

from mmoom.memory.cuda import CudaMemory
from mmoom.memory.host_limits import HostLimits, Room, shared_memory_room
from mmoom.memory.process import Workers, footprint, heap_bytes

# Gauges that ask the kernel or the driver are read once in this many iterations.
_SLOW_GAUGE_INTERVAL = 5
# malloc walks its free lists to answer, which takes long on a fragmented heap.
_MAX_HEAP_READ_SECONDS = 100e-6


class Gauges:
    """`read` returns the bytes of each gauge that is available on this machine."""

    def __init__(self, device: torch.device, device_limit: int | None = None) -> None:
        self._device_limit = device_limit
        self._cuda = CudaMemory(device.index) if device.type == 'cuda' else None
        self.device_name = self._cuda.name if self._cuda else str(device)
        self.workers = Workers()
        self._limits = HostLimits()
        self._latest: dict[str, int] = {}
        self._reads = 0
        self._heap_is_slow = False
        self._host_peak = footprint().peak
        self._peak_extra = 0
        self._device_peaks = deque([0], maxlen=100)
        self._step_peak = 0

    def read(self, *, everything: bool = False) -> dict[str, int]:
        """Slow gauges repeat their last value between reads, unless `everything` is set."""
        if not everything:
            self._reads += 1
        everything = everything or not self._latest or self._reads % _SLOW_GAUGE_INTERVAL == 0
        latest = self._latest
        if everything or not self._heap_is_slow:
            started = time.perf_counter()
            heap = heap_bytes()
            self._heap_is_slow = time.perf_counter() - started > _MAX_HEAP_READ_SECONDS
            if heap:
                latest['heap'] = heap
        if everything or 'heap' not in latest:
            process = footprint()
            latest.update(resident=process.private, shared=process.shared)
            if process.peak > self._host_peak:
                self._host_peak, self._peak_extra = process.peak, process.peak - process.resident
        if everything:
            latest['workers'] = self.workers.private_bytes()
            room = self._limits.tightest(process)
            latest['host'] = room.capacity - room.free
        if self._cuda is not None:
            allocated, reserved, peak = self._cuda.counters()
            peak, self._step_peak = max(peak, self._step_peak), 0
            self._device_peaks.append(peak)
            latest.update(device=allocated, device_reserved=reserved, device_peak=peak)
            if everything:
                latest['device_others'] = self._cuda.outside_allocator()
        return dict(latest)

    def note_device_peak(self) -> None:
        if self._cuda is not None:
            self._step_peak = self._cuda.counters().peak

    def overlook_host_peak(self) -> None:
        """Ignore a peak caused by a search or a checkpoint: a training step doesn't need that."""
        self._host_peak = footprint().peak

    def room(self, gauge: str) -> Room:
        """How much further the gauge can rise before a step fails."""
        if self._cuda is not None and gauge.startswith('device'):
            capacity = self._cuda.capacity()
            limit = self._cuda.name
            if self._device_limit is not None and self._device_limit < capacity:
                capacity, limit = self._device_limit, 'memory_limit'
            return Room(capacity - max(self._device_peaks), capacity, limit)
        host = self._limits.tightest(footprint())
        host = host._replace(free=host.free - self._peak_extra)
        return min(host, shared_memory_room() or host) if gauge == 'shared' else host
