"""On Windows and WSL, NVIDIA's driver moves what doesn't fit on a GPU to host memory.

No allocation fails then, and the run only gets slow. A cap on torch's allocator would make them
fail, but most versions of torch can't lift one again beyond the card's size. So it is only read.
"""

from __future__ import annotations

import platform
import sys

import torch

from mmoom.memory.cuda import CudaMemory, release_cached_memory


def can_spill(device: torch.device) -> bool:
    is_windows = sys.platform == 'win32' or 'microsoft' in platform.release().lower()
    return device.type == 'cuda' and is_windows


class SpillGauge:
    def __init__(self, device: torch.device) -> None:
        self._memory = CudaMemory(device.index)
        self._outside = 0
        self._has_fresh_cache = False

    def begin(self, may_empty_cache: bool) -> None:
        """torch empties its cache only when an allocation fails, so here it grows past the card."""
        self._has_fresh_cache = may_empty_cache and self._memory.counters().reserved > self._room()
        if self._has_fresh_cache:
            release_cached_memory()
            self._memory.reset_peak()

    def spilled(self) -> int:
        """The bytes beyond the card, unless only old blocks in the cache are to blame."""
        counters, room = self._memory.counters(), self._room()
        is_needed = self._has_fresh_cache or counters.peak > room
        return max(0, counters.reserved - room) if is_needed else 0

    def _room(self) -> int:
        free, total = torch.cuda.mem_get_info(self._memory.index)
        if free:  # a full card doesn't tell what others hold, so the last reading stands
            self._outside = max(0, total - free - self._memory.counters().reserved)
        return total - self._outside
