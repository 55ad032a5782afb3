"""Copies of the gradients and of the batch, which a step changes before its update."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.utils.tensors import bytes_of
from mmoom.utils.torch_private import copies, version

# Targets are smaller than this, and images larger.
_SMALL_TENSOR = 2**15
_ATOMS = frozenset({str, int, float, bool, type(None)})


class Gradients:
    """They are copied only during accumulation. Otherwise they are None, or on torch 1.13 zero."""

    @torch.no_grad()
    def __init__(self, parameters: Sequence[Tensor], accumulating: bool, on_host: bool) -> None:
        self._parameters = parameters
        self._before = [parameter.grad for parameter in parameters]
        self._present = [gradient for gradient in self._before if gradient is not None]
        self._values: Sequence[Tensor] | None = None
        if accumulating and not on_host:
            self._values = if_it_fits(lambda: copies(self._present))
        self.are_on_host = accumulating and self._values is None
        if self.are_on_host:
            self._values = list(map(_copy_to_host, self._present))

    @property
    def are_on_device(self) -> bool:
        return any(value.device.type != 'cpu' for value in self._values or ())

    def move_to_host(self) -> int:
        """Return the bytes that this frees on the device."""
        if self._values is None or not self.are_on_device:
            return 0
        self._values = list(map(_copy_to_host, self._values))
        return bytes_of(self._values)

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, gradient in zip(self._parameters, self._before):
            parameter.grad = gradient
        for index, gradient in enumerate(self._present):
            if self._values is None:
                gradient.zero_()
            else:
                gradient.copy_(self._values[index])

    def release(self) -> None:
        self._before, self._present, self._values = [], [], None


class BatchCopy:
    """YOLO losses, batch resizes and CutMix change their batch in place.

    Copying images at every step would be slow, so large tensors are copied only on request.
    """

    @torch.no_grad()
    def __init__(self, batch: Any, with_large: bool) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor | None]] = []
        found, seen = [batch], set()
        for item in found:
            if type(item) in _ATOMS or id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, dict):
                self._containers.append((item, dict(item)))
                found += item.values()
            elif isinstance(item, set):  # of field names
                self._containers.append((item, set(item)))
            elif isinstance(item, list):
                self._containers.append((item, list(item)))
                found += item
            elif isinstance(item, tuple):
                found += item
            elif isinstance(item, Tensor):
                self._tensors.append((item, _copy_of(item, with_large)))
            elif hasattr(item, 'to') and hasattr(item, '__dict__'):  # data samples and boxes
                found.append(vars(item))
        self._versions = [version(tensor) for tensor, _ in self._tensors]
        self._restored_large = False

    @property
    def large_was_changed(self) -> bool:
        changed = any(tensor.numel() > _SMALL_TENSOR for tensor, _ in self._changed())
        return changed or self._restored_large

    @property
    def is_lost(self) -> bool:
        return any(copy is None for _, copy in self._changed())

    @torch.no_grad()
    def restore(self) -> None:
        self._restored_large = self.large_was_changed
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for index, (tensor, copy) in enumerate(self._tensors):
            # Small ones always, since a write through NumPy or `.data` has no version.
            wanted = tensor.numel() <= _SMALL_TENSOR or version(tensor) != self._versions[index]
            if copy is not None and wanted and 0 not in tensor.stride():
                tensor.data.copy_(copy)
                self._versions[index] = version(tensor)

    def _changed(self) -> list[tuple[Tensor, Tensor | None]]:
        pairs = zip(self._tensors, self._versions)
        return [entry for entry, before in pairs if version(entry[0]) != before]


def _copy_of(tensor: Tensor, with_large: bool) -> Tensor | None:
    if tensor.numel() <= _SMALL_TENSOR:
        return tensor.clone()
    return _copy_to_host(tensor) if with_large else None


def _copy_to_host(tensor: Tensor) -> Tensor:
    """From a GPU it goes to pinned memory, and the host doesn't wait. Only copy it back."""
    return tensor.to('cpu', copy=True, non_blocking=tensor.is_cuda and not tensor.is_sparse)
