"""The CUDA allocator's counters. Reading them waits for no kernel."""

from __future__ import annotations

import torch

from mmoom.memory.host_limits import Room


class CudaMemory:
    def __init__(self, device: torch.device) -> None:
        self.index = torch.cuda.current_device() if device.index is None else device.index
        self.name = f'cuda:{self.index}'

    def counters(self) -> tuple[int, int, int]:
        """Bytes allocated, reserved, and allocated at the peak since anyone last reset that."""
        # memory_allocated() and its like each flatten and sort all of these counters.
        stats = torch.cuda.memory_stats_as_nested_dict(self.index)
        allocated = stats['allocated_bytes']['all']
        return allocated['current'], stats['reserved_bytes']['all']['current'], allocated['peak']

    def outside_allocator(self, reserved: int) -> int:
        """What other processes hold, with this one's CUDA context and libraries."""
        free, total = torch.cuda.mem_get_info(self.index)
        return max(0, total - free - reserved)

    def room(self, reserved: int, peak: int) -> Room:
        """What is left at a step's peak. The allocator gives up its cache before it fails."""
        free, total = torch.cuda.mem_get_info(self.index)
        capacity = free + reserved
        # Older versions of torch can set a cap, but not tell it.
        if hasattr(torch.cuda, 'get_per_process_memory_fraction'):
            cap = int(total * torch.cuda.get_per_process_memory_fraction(self.index))
            capacity = min(capacity, cap)
        return Room(capacity - peak, capacity, self.name)
