"""What the simulated device remembers. Tests may read and set it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Callable

import torch

from tests.support.simulated_cuda.allocator import MIB, CachingAllocator

DEVICE = torch.device('cuda', 0)


@dataclass
class State:
    """`before_kernel` is called with each operator's name, to inject faults."""

    rng: torch.Tensor = field(default_factory=lambda: torch.Generator().manual_seed(0).get_state())
    failed_assert: str | None = None
    warns_of_syncs: bool = False
    before_kernel: Callable[[str], None] | None = None

    def note_sync(self) -> None:
        if self.warns_of_syncs:
            warnings.warn('called a synchronizing CUDA operation', stacklevel=2)

    def require_working(self) -> None:
        """After a device-side assert, every later call fails."""
        if self.failed_assert:
            raise RuntimeError(f'CUDA error: device-side assert triggered ({self.failed_assert})')


state = State()
memory = CachingAllocator(8192 * MIB)
