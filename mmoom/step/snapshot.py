"""A copy of containers, tensors, arrays and random generators, which can be put back in place."""

from __future__ import annotations

import math
from typing import Any, Iterable

import numpy as np
import torch
from torch import Tensor

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.memory.host_copies import copy_to_host
from mmoom.utils.objects import (
    ARRAYS,
    CONTAINERS,
    GENERATORS,
    generator_state,
    reachable,
    set_generator_state,
)
from mmoom.utils.tensors import are_identical, is_small, is_strided, is_wrapper, write_into
from mmoom.utils.torch_private import version


class Snapshot:
    """Takes objects as `reachable` lists them.

    Copying images or weights at every step would be slow, so large values are copied on request.
    Those go to the host, and with `on_host` so do the small ones.
    """

    @torch.no_grad()
    def __init__(self, objects: Iterable[Any], with_large: bool, on_host: bool = False) -> None:
        self._on_host = on_host
        self.large: list[Any] = []
        self.generators: list[tuple[Any, Any]] = []
        self.others: list[Any] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._tensors: list[_TensorCopy] = []
        self._uncopied: list[tuple[Tensor, int]] = []
        for item in objects:
            if isinstance(item, CONTAINERS):
                self._containers.append((item, dict(item) if isinstance(item, dict) else [*item]))
            elif isinstance(item, ARRAYS):
                self._add(item, with_large)
            elif isinstance(item, GENERATORS):
                self.generators.append((item, generator_state(item)))
            else:
                self.others.append(item)

    @classmethod
    def of(cls, root: Any, with_large: bool) -> Snapshot:
        return cls(reachable([root], most_items=math.inf), with_large)

    @property
    def tensors(self) -> list[Tensor]:
        return [*(copy.tensor for copy in self._tensors), *(one for one, _ in self._uncopied)]

    @property
    def is_lost(self) -> bool:
        """A tensor that wasn't copied has been changed in place."""
        return any(version(tensor) != before for tensor, before in self._uncopied)

    @torch.no_grad()
    def restore(self) -> None:
        """Values are written only where they differ, since a batch may be in read-only memory."""
        for container, contents in self._containers:
            container.clear()
            if isinstance(container, dict):
                for key, item in contents.items():
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(contents)
        for array, before in self._arrays:
            if array.flags.writeable and array.tobytes() != before.tobytes():
                array[...] = before
        for copy in self._tensors:
            copy.restore()
        for generator, state in self.generators:
            set_generator_state(generator, state)

    def _add(self, item: Any, with_large: bool) -> None:
        if not (small := is_small(item)):
            self.large.append(item)
        if isinstance(item, np.ndarray):
            if small or with_large:
                self._arrays.append((item, item.copy()))
        elif (small or with_large) and not is_wrapper(item):
            self._tensors.append(_TensorCopy(item, small and not self._on_host))
        else:
            self._uncopied.append((item, version(item)))


class _TensorCopy:
    __slots__ = ('_place', '_requires_grad', '_values', 'tensor')

    def __init__(self, tensor: Tensor, may_stay_on_device: bool) -> None:
        self.tensor = tensor
        self._place = _place_of(tensor)
        self._requires_grad = tensor.requires_grad
        values = if_it_fits(tensor.clone) if may_stay_on_device else None
        self._values = copy_to_host(tensor) if values is None else values

    def restore(self) -> None:
        tensor, values = self.tensor, self._values
        if tensor.requires_grad != self._requires_grad:
            (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(self._requires_grad)
        if _place_of(tensor) != self._place:  # as after `tensor.data = ...` or `unsqueeze_`
            tensor.data = values.to(self._place[0], copy=True)
        elif not are_identical(tensor, values):
            write_into(tensor, values)


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    if not is_strided(tensor):
        return (tensor.device,)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
