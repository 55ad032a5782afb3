"""The one reader of a GPU's memory. No reading of a healthy step waits for a kernel."""

from __future__ import annotations

import enum
import os
from typing import NamedTuple

import torch
from torch import nn

_PEAKS_BEFORE_RESETS = [0]
# cuDNN 8 takes about half of this to load its kernels.
_ROOM_FOR_LIBRARIES = 2**30


class Room(enum.Enum):
    """What the driver has left for the libraries, which can't use torch's cache."""

    AMPLE = enum.auto()
    FULL = enum.auto()
    BROKEN = enum.auto()  # a kernel has failed, and every later call does


class Counters(NamedTuple):
    """The caching allocator's bytes. `peak` is the most allocated since anyone last reset it."""

    allocated: int
    reserved: int
    peak: int


class Gpu(NamedTuple):
    """Bytes on one device. `total` and `free` are None if it is too full to be asked."""

    number: int
    allocated: int
    reserved: int
    total: int | None
    free: int | None
    processes: dict[int, int]  # pid to bytes; empty without nvidia-ml-py


class CudaMemory:
    def __init__(self, index: int | None) -> None:
        self.index = torch.cuda.current_device() if index is None else index
        self.name = f'cuda:{self.index}'

    def counters(self) -> Counters:
        # memory_allocated() and similar functions are slower: each sorts all of these counters.
        stats = torch.cuda.memory_stats_as_nested_dict(self.index)
        allocated, reserved = stats['allocated_bytes']['all'], stats['reserved_bytes']['all']
        return Counters(allocated['current'], reserved['current'], allocated['peak'])

    def reset_peak(self) -> None:
        _PEAKS_BEFORE_RESETS[0] = max(_PEAKS_BEFORE_RESETS[0], self.counters().peak)
        torch.cuda.reset_peak_memory_stats(self.index)

    def outside_allocator(self) -> int:
        """What other processes hold, plus this process's CUDA context and libraries."""
        free, total = torch.cuda.mem_get_info(self.index)
        return max(0, total - free - self.counters().reserved)

    def fraction(self) -> float:
        """The share of the card that this process may reserve. Older torch can't tell it."""
        getter = getattr(torch.cuda, 'get_per_process_memory_fraction', None)
        # With no limit, cudaMallocAsync gives a huge number, which torch's setter refuses.
        return min(getter(self.index), 1.0) if getter else 1.0

    def capacity(self) -> int:
        """The most that torch can allocate. Its cache counts as free, since it is reused."""
        free, total = torch.cuda.mem_get_info(self.index)
        return min(free + self.counters().reserved, int(total * self.fraction()))

    def describe(self) -> Gpu:
        free = total = None
        try:
            free, total = torch.cuda.mem_get_info(self.index)
        except RuntimeError as error:
            if 'out of memory' not in str(error):
                raise
        allocated, reserved, _ = self.counters()
        return Gpu(self.index, allocated, reserved, total, free, self._processes())

    def _processes(self) -> dict[int, int]:
        try:
            import pynvml
        except ImportError:
            return {}
        name = self._nvml_name()
        try:
            pynvml.nvmlInit()
            try:
                if name.isdigit():
                    handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
                else:
                    handle = pynvml.nvmlDeviceGetHandleByUUID(name.encode())
                running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError:
            return {}
        # Windows gives None for each process's memory.
        return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory}

    def _nvml_name(self) -> str:
        """A UUID if torch knows it. NVML numbers all the machine's GPUs, in an order of its own."""
        visible = os.environ.get('CUDA_VISIBLE_DEVICES')
        name = visible.split(',')[self.index].strip() if visible else str(self.index)
        uuid = getattr(torch.cuda.get_device_properties(self.index), 'uuid', None)
        return name if uuid is None or name.startswith('MIG-') else f'GPU-{uuid}'


def take_peak_before_resets() -> int:
    """The highest that `reset_peak` has erased since the last call. Like torch's, it is global."""
    peak, _PEAKS_BEFORE_RESETS[0] = _PEAKS_BEFORE_RESETS[0], 0
    return peak


def read_gpus(model: nn.Module, every_visible: bool = False) -> list[Gpu]:
    """Read the GPUs in use. Asking another would start a CUDA context there, and take memory."""
    if not torch.cuda.is_initialized():
        return []
    wrappers = [module for module in model.modules() if isinstance(module, nn.DataParallel)]
    wanted = {index for wrapper in wrappers for index in wrapper.device_ids}
    return [
        gpu.describe()
        for gpu in map(CudaMemory, range(torch.cuda.device_count()))
        if every_visible or gpu.index in wanted or gpu.counters().reserved
    ]


def least_room() -> Room:
    """That of the fullest GPU in use. It waits for their kernels, so ask only after an error."""
    try:
        for gpu in _gpus_in_use():
            torch.cuda.synchronize(gpu.index)
            free, total = torch.cuda.mem_get_info(gpu.index)
            if free < min(_ROOM_FOR_LIBRARIES, total / 2):
                return Room.FULL
    except RuntimeError as error:
        return Room.FULL if 'out of memory' in str(error) else Room.BROKEN
    return Room.AMPLE


def has_refused_a_tensor() -> bool:
    """Has the allocator ever failed in this process? cuDNN catches that error for a workspace."""
    stats = torch.cuda.memory_stats_as_nested_dict
    return any(stats(gpu.index).get('num_ooms') for gpu in _gpus_in_use())


def _gpus_in_use() -> list[CudaMemory]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [gpu for gpu in map(CudaMemory, range(count)) if gpu.counters().reserved]


def release_cached_memory() -> None:
    """Give torch's unused GPU memory back to the driver.

    torch does that by itself only for its own tensors. cuBLAS, NCCL and kernels that are loaded
    on first use allocate outside its cache, and fail while the cache holds the card.
    """
    torch.cuda.empty_cache()  # it does nothing before CUDA has started
