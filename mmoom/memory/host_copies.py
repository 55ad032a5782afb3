"""Copy a tensor to the host, and never pin more memory than the host can spare."""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import nullcontext

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.memory.host_limits import share_of_free_memory
from mmoom.utils.tensors import is_strided
from mmoom.utils.torch_private import local_shard, outside_modes, with_shard

# These keep their tensors in the host's own memory.
_HOST_TYPES = ('cpu', 'mps')
_HOST_SHARE = 0.75  # of the free memory. Dataloader workers need some too.
# Reading the free memory is slow, but other ranks pin too. So a reading holds for this many bytes.
_BYTES_PER_READING = 2**26


class _PinnedBlocks:
    """Our blocks in torch's host allocator.

    It rounds a size up to a power of two, reuses a block only for that power, and never returns it.
    """

    def __init__(self) -> None:
        self._total = self._granted = 0
        self._idle: Counter[int] = Counter()

    def room(self) -> int:
        return max(0, int((share_of_free_memory() + self._total) * _HOST_SHARE) - self._total)

    def copy(self, tensor: Tensor) -> Tensor | None:
        """None if it needs a new block, and the host or the driver has no room for that."""
        size = 1 << (tensor.numel() * tensor.element_size() - 1).bit_length()
        is_new = not self._idle[size]
        if is_new and size > self._granted:
            self._granted = min(self.room(), max(size, _BYTES_PER_READING))
            if size > self._granted:
                return None
        copy = if_it_fits(lambda: Tensor.to(tensor, 'cpu', non_blocking=True))
        if copy is None:
            return None
        if is_new:
            self._total += size
            self._granted -= size
        else:
            self._idle[size] -= 1
        weakref.finalize(copy, self._idle.update, [size])
        return copy


_pinned = _PinnedBlocks()


def is_apart_from_host(device: torch.device) -> bool:
    """Does moving a tensor to the host free any of this device's memory?"""
    return device.type not in _HOST_TYPES


def room_to_pin() -> int:
    """The bytes that this process may add to its pinned memory."""
    return _pinned.room()


def copy_to_host(tensor: Tensor, pin: bool = True) -> Tensor:
    """From a GPU it goes to pinned memory, and the host doesn't wait. So wait before reading it.

    Without `pin`, or without room for that, it goes to ordinary memory, which is slower.
    On a CPU, `memory_limit` stands for a device's size, so it doesn't count this copy.
    """
    if tensor.is_meta:
        return tensor
    if (shard := local_shard(tensor)) is not tensor:
        return with_shard(tensor, copy_to_host(shard, pin))
    is_ordinary = is_strided(tensor)
    with outside_modes() if is_ordinary else nullcontext():
        if tensor.device.type == 'cpu':
            return tensor.detach().clone()
        copy = _pinned.copy(tensor.detach()) if pin and is_ordinary and tensor.is_cuda else None
        # Not the tensor's own `to`: that of a quantised weight may change the weight.
        return Tensor.to(tensor.detach(), 'cpu') if copy is None else copy
