"""Check many tensors at once."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mmoom.utils.torch_private import BatchNorm, flatten, norms
from mmoom.utils.trees import tensors_in

_FEW_VALUES = 2**20


def dense(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def bytes_of(tree: Any) -> int:
    """Sparse tensors count as 0: their size can't be read without allocating."""
    sized = {id(one): one for one in tensors_in(tree) if not (one.is_sparse or is_lazy(one))}
    return sum(tensor.numel() * tensor.element_size() for tensor in sized.values())


def kind_of(tensor: Tensor) -> object:
    """torch's many-tensor kernels need one device and dtype. Vectors go apart, to be joined."""
    return tensor.device, tensor.dtype, tensor.ndim == 1


def alike(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[kind_of(tensor)].append(tensor)
    return list(groups.values())


def joined(group: list[Tensor]) -> Tensor:
    """One new vector with all the values. For vectors, making flat views would double the time."""
    return torch.cat(group) if set(map(Tensor.dim, group)) == {1} else flatten(group)


@torch.no_grad()
def magnitude(groups: Iterable[list[Tensor]], device: torch.device, order: int = 2) -> Tensor:
    """A scalar that is finite if these groups of dense tensors are sound. It does not wait.

    It can overflow where `is_sound` holds, in half precision, so confirm with that.
    """
    total = torch.zeros((), device=device)
    for group in groups:
        # Most tensors are biases and scales, for which one copy is quicker than a norm each.
        if len(group) > 1 and group[0].ndim == 1 and sum(map(Tensor.numel, group)) < _FEW_VALUES:
            group = [joined(group)]
        total += torch.stack(list(norms(group, order))).sum(dtype=torch.float32).to(device)
    return total


@torch.no_grad()
def is_sound(tensor: Tensor, scale: float = 1.0) -> bool:
    """Finite, and so is its square: past that, Adam's state and the clipping norm overflow."""
    values = dense(tensor)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return math.isfinite(torch.linalg.vector_norm(values if scale == 1 else values / scale))


def is_finite(tensor: Tensor) -> bool:
    return bool(dense(tensor).isfinite().all())


def spoiled_weights(model: nn.Module, device: torch.device) -> list[str]:
    """Names of non-finite parameters and BatchNorm statistics.

    Other buffers, and infinities in frozen parameters, can be masks or sentinels.
    """
    named: list[tuple[str, Tensor]] = list(model.named_parameters())
    for prefix, module in model.named_modules():
        if isinstance(module, BatchNorm):
            named += module.named_buffers(prefix, recurse=False)
    named = [
        (name, tensor)
        for name, tensor in named
        if not is_lazy(tensor) and tensor.is_floating_point()
    ]
    if math.isfinite(magnitude(alike(dense(tensor) for _, tensor in named), device)):
        return []
    return [name for name, tensor in named if _is_spoiled(tensor)]


def read(scalars: Sequence[Tensor]) -> list[float]:
    """The only way in which a healthy step waits for the device."""
    return torch.stack(list(scalars)).tolist()


def _is_spoiled(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return bool(tensor.isnan().any())
    return not is_finite(tensor)
