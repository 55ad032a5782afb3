"""How much memory a device offers, what a step takes of it, and `memory_limit`."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterable, Iterator

import torch
from torch import Tensor

from mmoom.memory.cuda import CudaMemory, release_cached_memory
from mmoom.memory.host_limits import HostLimits
from mmoom.memory.process import footprint
from mmoom.memory.tensor_meter import TensorMeter


class Budget:
    """The host's memory, with no limit. Its figures are the whole process's, so they are rough."""

    _resting: int | None = None

    def enforced(self) -> ContextManager[Any]:
        return nullcontext()

    def begin_measuring(self) -> int:
        """Return the bytes in use between steps."""
        # The first answer stands, since the C allocator keeps much of what a step frees.
        self._resting = self._resting or footprint().resident
        return self._resting

    def peak(self) -> int:
        return footprint().peak

    def in_use(self) -> int:
        return footprint().resident

    def capacity(self) -> int:
        process = footprint()
        return process.resident + HostLimits().tightest(process).free

    def unreserved(self) -> int:
        """The bytes of a GPU that no step has needed yet."""
        return 0

    def shrink_to_limit(self) -> int:
        """Give back a cache that is over the limit. Return the bytes that are still over it."""
        return 0


class CudaBudget(Budget):
    """The limit is the caching allocator's own, which counts reserved bytes."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self._memory = CudaMemory(device.index)
        self._total = torch.cuda.get_device_properties(device).total_memory
        self._limit = None if limit is None else min(limit, self._total)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        if self._limit is None:
            yield
            return
        self.shrink_to_limit()  # the allocator checks its limit only when its cache grows
        before, index = self._memory.fraction(), self._memory.index
        torch.cuda.set_per_process_memory_fraction(min(before, self._limit / self._total), index)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, index)

    def begin_measuring(self) -> int:
        self._memory.reset_peak()
        return self._memory.counters().allocated

    def peak(self) -> int:
        return self._memory.counters().peak

    def in_use(self) -> int:
        return self._memory.counters().allocated

    def capacity(self) -> int:
        return min(self._memory.capacity(), self._limit or self._total)

    def unreserved(self) -> int:
        return self.capacity() - self._memory.counters().reserved

    def shrink_to_limit(self) -> int:
        if self._limit is None or self._memory.counters().reserved <= self._limit:
            return 0
        release_cached_memory()
        return max(0, self._memory.counters().reserved - self._limit)


class MeteredBudget(Budget):
    """A limit on tensors' bytes, as on a GPU, for devices whose allocator has none."""

    def __init__(self, limit: int, resident: Callable[[], Iterable[Tensor]]) -> None:
        self._meter = TensorMeter(limit)
        self._resident = resident

    def enforced(self) -> ContextManager[Any]:
        self._meter.adopt(self._resident())
        return self._meter

    def begin_measuring(self) -> int:
        self._meter.peak = self.in_use()
        return self._meter.peak

    def peak(self) -> int:
        return self._meter.peak

    def in_use(self) -> int:
        self._meter.adopt(self._resident())
        return self._meter.in_use()

    def capacity(self) -> int:
        return int(self._meter.limit)


def budget_for(
    device: torch.device, limit: int | None, resident: Callable[[], Iterable[Tensor]]
) -> Budget:
    """`resident` lists the tensors that outlive a step: weights and optimizer state."""
    if device.type == 'cuda':
        return CudaBudget(device, limit)
    return Budget() if limit is None else MeteredBudget(limit, resident)
