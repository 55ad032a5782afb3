"""Copies of tensors of any kind, which can be put back in place."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import if_it_fits, is_out_of_memory
from mmoom.memory.host_copies import copy_to_host
from mmoom.utils.tensors import (
    are_identical,
    group_by_kind,
    is_small,
    is_strided,
    is_wrapper,
    joined,
    write_into,
)
from mmoom.utils.torch_private import local_shard, versions


class TensorCopies:
    """Large ones are copied only `with_large`. They go to the host, and with `on_host` all do."""

    @torch.no_grad()
    def __init__(self, tensors: Sequence[Tensor], with_large: bool, on_host: bool) -> None:
        self.tensors = list(tensors)
        self.large: list[Any] = []
        self._copies: list[_Copy] = []
        self._uncopied: list[Tensor] = []
        joinable = []
        for tensor in tensors:
            if not is_small(tensor):
                self.large.append(tensor)
                if with_large:
                    self._add([tensor], on_host=True)
                else:
                    self._uncopied.append(tensor)
            elif not on_host and _can_be_joined(tensor):
                joinable.append(tensor)
            else:
                self._add([tensor], on_host)
        for group in group_by_kind(joinable):
            self._add(group, on_host=False)
        self._versions = versions(self._uncopied)

    @property
    def is_lost(self) -> bool:
        """A tensor that wasn't copied has been changed in place."""
        return versions(self._uncopied) != self._versions

    def restore(self) -> None:
        for copy in self._copies:
            copy.restore()

    def _add(self, group: list[Tensor], on_host: bool) -> None:
        if copy := _try_to_copy(group, on_host):
            self._copies.append(copy)
        elif len(group) == 1:
            self._uncopied += group
        else:
            for tensor in group:
                self._add([tensor], on_host)


class _Copy:
    """The values of one tensor, or of several of one kind, joined, which is faster."""

    def __init__(self, tensors: list[Tensor], values: Tensor) -> None:
        self._tensors, self._values, self._device = tensors, values, tensors[0].device
        self._places = list(map(_place_of, tensors))
        self._requires_grad = [tensor.requires_grad for tensor in tensors]

    def restore(self) -> None:
        saved = zip(self._tensors, self._places, self._requires_grad, self._each_ones_values())
        for tensor, place, requires_grad, values in saved:
            if tensor.requires_grad != requires_grad:
                (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(requires_grad)
            if tensor.device != self._device or _place_of(tensor) != place:
                tensor.data = values.to(self._device, copy=True)
            elif not are_identical(tensor, values):
                write_into(tensor, values)

    def _each_ones_values(self) -> Iterable[Tensor]:
        if len(self._tensors) == 1:
            return [self._values]
        shapes = [shape for shape, *_ in self._places]
        return map(Tensor.view, self._values.split([shape.numel() for shape in shapes]), shapes)


def _try_to_copy(group: list[Tensor], on_host: bool) -> _Copy | None:
    first = local_shard(group[0])
    if is_wrapper(first):
        return None
    try:
        if len(group) > 1:
            values = if_it_fits(lambda: joined(group))
            return None if values is None else _Copy(group, values)
        values = None if on_host else if_it_fits(first.clone)
        return _Copy(group, copy_to_host(first) if values is None else values)
    except RuntimeError as error:  # such as a tensor that has escaped from `vmap`
        if is_out_of_memory(error):
            raise
        return None


def _can_be_joined(tensor: Tensor) -> bool:
    """A joined copy keeps neither a subclass nor strides."""
    return type(tensor) is Tensor and is_strided(tensor) and tensor.is_contiguous()


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    """It changes after `tensor.data = ...` or `unsqueeze_`."""
    return (tensor.shape, tensor.stride(), tensor.data_ptr()) if is_strided(tensor) else ()
