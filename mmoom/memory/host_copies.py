"""Copy a tensor to the host."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from mmoom.utils.tensors import is_strided
from mmoom.utils.torch_private import local_shard, outside_modes, with_shard

# These keep their tensors in the host's own memory.
_HOST_TYPES = ('cpu', 'mps')


def is_apart_from_host(device: torch.device) -> bool:
    """Does moving a tensor to the host free any of this device's memory?"""
    return device.type not in _HOST_TYPES


def copy_to_host(tensor: Tensor) -> Tensor:
    """From a GPU it goes to pinned memory, and the host doesn't wait. So wait before reading it.

    On a CPU, `memory_limit` stands for a device's size, so it doesn't count this copy.
    """
    if tensor.is_meta:
        return tensor
    if (shard := local_shard(tensor)) is not tensor:
        return with_shard(tensor, copy_to_host(shard))
    is_ordinary = is_strided(tensor)
    with outside_modes() if is_ordinary else nullcontext():
        if tensor.device.type == 'cpu':
            return tensor.detach().clone()
        # Not the tensor's own `to`: that of a quantised weight may change the weight.
        return Tensor.to(tensor.detach(), 'cpu', non_blocking=tensor.is_cuda and is_ordinary)
