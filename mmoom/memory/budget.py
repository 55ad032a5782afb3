"""How much memory a device offers, what a step takes of it, and `memory_limit`."""

from __future__ import annotations

import sys
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterable, Iterator

import psutil
import torch
from torch import Tensor

from mmoom.memory.allocation_errors import release_cached_memory
from mmoom.memory.cuda import CudaMemory
from mmoom.memory.tensor_meter import TensorMeter


class Budget:
    """The host's memory, with no limit. Its figures are the whole process's, so they are rough."""

    _resting: int | None = None

    def enforced(self) -> ContextManager[Any]:
        return nullcontext()

    def begin_measuring(self) -> int:
        """Return the bytes in use between steps."""
        # The first answer stands, since the C allocator keeps much of what a step frees.
        self._resting = self._resting or psutil.Process().memory_info().rss
        return self._resting

    def peak(self) -> int:
        if sys.platform == 'win32':
            return psutil.Process().memory_info().peak_wset
        import resource

        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return most if sys.platform == 'darwin' else most * 1024

    def capacity(self) -> int:
        return psutil.Process().memory_info().rss + psutil.virtual_memory().available

    def unreserved(self) -> int:
        """The bytes of a GPU that no step has needed yet."""
        return 0

    def excess(self) -> int:
        """The bytes over the limit that the allocator holds and can't give back."""
        return 0


class CudaBudget(Budget):
    """The limit is the caching allocator's own, which counts reserved bytes."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self._device = device
        self._memory = CudaMemory(device)
        self._total = torch.cuda.get_device_properties(device).total_memory
        self._limit = None if limit is None else min(limit, self._total)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        if self._limit is None:
            yield
            return
        if self._over_limit():  # the allocator checks its limit only when its cache grows
            release_cached_memory()
        # Older torch can't say what the fraction was.
        getter = getattr(torch.cuda, 'get_per_process_memory_fraction', lambda device: 1.0)
        before = getter(self._device)
        fraction = min(before, self._limit / self._total)
        torch.cuda.set_per_process_memory_fraction(fraction, self._device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self._device)

    def begin_measuring(self) -> int:
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_allocated(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)

    def capacity(self) -> int:
        return min(self._memory.room(self._reserved(), 0).capacity, self._limit or self._total)

    def unreserved(self) -> int:
        return self.capacity() - self._reserved()

    def excess(self) -> int:
        if self._over_limit():
            release_cached_memory()
        return self._over_limit()

    def _over_limit(self) -> int:
        return 0 if self._limit is None else max(0, self._reserved() - self._limit)

    def _reserved(self) -> int:
        return self._memory.counters()[1]


class MeteredBudget(Budget):
    """A limit on tensors' bytes, as on a GPU, for devices whose allocator has none."""

    def __init__(self, limit: int, resident: Callable[[], Iterable[Tensor]]) -> None:
        self._meter = TensorMeter(limit)
        self._resident = resident

    def enforced(self) -> ContextManager[Any]:
        self._meter.adopt(self._resident())
        return self._meter

    def begin_measuring(self) -> int:
        self._meter.adopt(self._resident())
        self._meter.peak = self._meter.in_use()
        return self._meter.peak

    def peak(self) -> int:
        return self._meter.peak

    def capacity(self) -> int:
        return int(self._meter.limit)


def budget_for(
    device: torch.device, limit: int | None, resident: Callable[[], Iterable[Tensor]]
) -> Budget:
    """`resident` lists the tensors that outlive a step: weights and optimizer state."""
    if device.type == 'cuda':
        return CudaBudget(device, limit)
    return Budget() if limit is None else MeteredBudget(limit, resident)
