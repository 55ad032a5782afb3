"""Check many tensors at once."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mmoom.utils.torch_private import flatten, norms
from mmoom.utils.trees import tensors_in

_FEW_VALUES = 2**20


def dense(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def bytes_of(tree: Any) -> int:
    """Sparse tensors count as 0: their size can't be read without allocating."""
    sized = {id(one): one for one in tensors_in(tree) if not (one.is_sparse or is_lazy(one))}
    return sum(tensor.numel() * tensor.element_size() for tensor in sized.values())


def kind_of(tensor: Tensor) -> object:
    """A group key. Foreach kernels need one device and dtype, and 1-D tensors are concatenated."""
    return tensor.device, tensor.dtype, tensor.ndim == 1


def group_by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[kind_of(tensor)].append(tensor)
    return list(groups.values())


def joined(group: list[Tensor]) -> Tensor:
    """One new vector with all the values. Flattening 1-D tensors first would double the time."""
    return torch.cat(group) if set(map(Tensor.dim, group)) == {1} else flatten(group)


@torch.no_grad()
def total_norm(groups: Iterable[list[Tensor]], device: torch.device, order: int = 2) -> Tensor:
    """The sum of these dense tensors' norms, with no host sync.

    In half precision it can overflow on good values, so confirm with `has_finite_norm`.
    """
    total = torch.zeros((), device=device)
    for group in groups:
        # Most tensors are biases and scales, and one copy is faster than a norm for each.
        if len(group) > 1 and group[0].ndim == 1 and sum(map(Tensor.numel, group)) < _FEW_VALUES:
            group = [joined(group)]
        total += torch.stack(list(norms(group, order))).sum(dtype=torch.float32).to(device)
    return total


@torch.no_grad()
def has_finite_norm(tensor: Tensor, scale: float = 1.0) -> bool:
    """Finite values with an infinite norm would overflow Adam's state and gradient clipping."""
    values = dense(tensor)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return math.isfinite(torch.linalg.vector_norm(values if scale == 1 else values / scale))


def is_finite(tensor: Tensor) -> bool:
    return bool(dense(tensor).isfinite().all())
