"""Read, compare and check tensors of any kind, and many at once."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from operator import attrgetter
from typing import Any, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from mmoom.utils.torch_private import flatten, local_shard, norms, storage_id, storage_of
from mmoom.utils.trees import tensors_in

_FEW_VALUES = 2**20
# Targets and statistics have fewer values than this, and images and most weights more.
_SMALL = 2**15
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OWN_DISPATCH = getattr(Tensor, '__torch_dispatch__', None)
# A group key. Foreach kernels need one device and dtype, and 1-D tensors are concatenated.
kind_of = attrgetter('device', 'dtype', 'ndim')


def is_small(values: Tensor | np.ndarray) -> bool:
    return (values.size if isinstance(values, np.ndarray) else values.numel()) <= _SMALL


def size_of(values: Tensor | np.ndarray) -> int:
    return values.nbytes if isinstance(values, np.ndarray) else bytes_of(values)


def is_strided(tensor: Tensor) -> bool:
    """Is it an ordinary tensor, whose values lie in its own memory?"""
    return (
        _is_ordinary(type(tensor))
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def has_plain_floats(tensor: Tensor) -> bool:
    """Few operators take floats of one byte."""
    return is_strided(tensor) and tensor.is_floating_point() and tensor.element_size() > 1


def is_wrapper(tensor: Tensor) -> bool:
    """It is lazy, or implements its own operators, as DTensor does. So any of them may fail."""
    return not _is_ordinary(type(tensor))


@functools.lru_cache(maxsize=None)
def _is_ordinary(kind: type) -> bool:
    has_own_operators = getattr(kind, '__torch_dispatch__', None) is not _OWN_DISPATCH
    return not (
        has_own_operators or issubclass(kind, (UninitializedBuffer, UninitializedParameter))
    )


def is_freed(tensor: Tensor) -> bool:
    """FSDP empties a gathered weight's storage after use. Reading it, or a view, would crash."""
    try:
        return is_strided(tensor) and tensor.numel() > 0 and not storage_of(tensor).nbytes()
    except RuntimeError:  # it has none, such as a tensor inside `vmap`
        return False


def values_of(tensor: Tensor) -> Tensor | None:
    """The stored values as an ordinary tensor, or None if they can't be read."""
    if is_strided(tensor := local_shard(tensor)):
        return None if is_freed(tensor) else tensor
    if tensor.is_meta or is_wrapper(tensor):
        return None
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.is_nested:
        return torch.cat([one.flatten() for one in tensor.detach().unbind()])
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def dense(tensor: Tensor) -> Tensor:
    values = None if tensor.layout is torch.strided else values_of(tensor)
    return local_shard(tensor) if values is None else values


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Of a sparse one, its stored values. Of a sharded one, this rank's."""
    return [dense(gradient) for one in parameters if (gradient := one.grad) is not None]


def floats_in(tree: Any) -> list[Tensor]:
    """The values of the tensors that can hold a NaN, as ordinary real tensors."""
    found = (values_of(tensor) for tensor in tensors_in(tree))
    real = (_real(values.detach()) for values in found if values is not None and values.numel())
    # Few operators take floats of one byte.
    return [
        one.float() if one.element_size() < 2 else one for one in real if one.is_floating_point()
    ]


def bits(tensor: Tensor) -> Tensor:
    """An ordinary tensor's values as integers, among which a NaN equals itself."""
    return _real(tensor.detach()).resolve_neg().view(_WORDS[_real(tensor).element_size()])


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def are_identical(tensor: Tensor, copy: Tensor) -> bool:
    """Values that can't be read count as identical. `copy` may still be on its way to the host."""
    if (values := values_of(tensor)) is None:
        return True
    values = values.to(copy.device)
    before = values_of(copy)
    return before is not None and torch.equal(bits(values), bits(before))


def write_into(tensor: Tensor, values: Tensor) -> None:
    """The version stays as it is, so a graph from outside the step can still use the tensor."""
    tensor, values = local_shard(tensor), local_shard(values)
    if not is_strided(tensor):
        tensor.copy_(values)
        return
    target = tensor.data
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis]:  # an expanded tensor holds each value once
            target, values = target.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    with torch.inference_mode(tensor.is_inference()):
        target.copy_(values)


def bytes_of(tree: Any) -> int:
    """Only ordinary tensors count: a sparse one's size can't be read without allocating."""
    shards = map(local_shard, tensors_in(tree))
    sized = {id(one): one for one in shards if is_strided(one) or one.is_meta}
    return sum(tensor.numel() * tensor.element_size() for tensor in sized.values())


def storages_of(tensors: Iterable[Tensor]) -> dict[int, Any]:
    """Those of the ordinary ones, by their ids."""
    storages = (storage_of(tensor) for tensor in map(local_shard, tensors) if is_strided(tensor))
    return {storage_id(storage): storage for storage in storages}


def group_by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[kind_of(tensor)].append(tensor)
    return list(groups.values())


def joined(group: list[Tensor]) -> Tensor:
    """One new vector with all the values. Flattening 1-D tensors first would double the time."""
    try:
        return torch.cat(group) if group[0].ndim == 1 else flatten(group)
    except RuntimeError:  # a buffer may have changed its shape since it was grouped
        return flatten(group)


def summed(values: Any, device: torch.device) -> Tensor:
    """A float32 scalar on the device. Most losses are one already, and each operator takes time."""
    total = values if isinstance(values, Tensor) else torch.as_tensor(values)
    return (total.sum() if total.ndim else total).to(device, torch.float32)


def norms_of(groups: Iterable[list[Tensor]], device: torch.device, order: int = 2) -> list[Tensor]:
    """Float32 scalars on the device, which add up to the sum of these dense tensors' norms.

    It has no host sync. Call it under `no_grad`. In half precision a norm can overflow on good
    values, so confirm with `has_finite_norm`.
    """
    found: list[Tensor] = []
    for group in groups:
        # Most tensors are biases and scales, and one copy is faster than a norm for each.
        if len(group) > 1 and group[0].ndim == 1 and sum(map(Tensor.numel, group)) < _FEW_VALUES:
            group = [joined(group)]
        each = norms(group, order)
        if each[0].dtype is not torch.float32 or each[0].device != device:
            each = [torch.stack(list(each)).sum(dtype=torch.float32).to(device)]
        found += each
    return found


@torch.no_grad()
def total_norm(tensors: Iterable[Tensor], device: torch.device) -> float:
    """The sum of `norms_of` these tensors, with one host sync."""
    found = norms_of(group_by_kind(tensors), device)
    return sum(torch.stack(found).tolist()) if found else 0.0


@torch.no_grad()
def has_finite_norm(tensor: Tensor, scale: float = 1.0) -> bool:
    """Finite values with an infinite norm would overflow Adam's state and gradient clipping."""
    values = dense(tensor)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return math.isfinite(norms([values if scale == 1 else values / scale])[0])


def is_finite(tensor: Tensor) -> bool:
    return bool(dense(tensor).isfinite().all())
