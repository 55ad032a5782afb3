"""A copy of containers, tensors, arrays and random generators, which can be put back in place."""

from __future__ import annotations

import operator
from collections import OrderedDict
from typing import Any, Iterable

import numpy as np
import torch
from torch import Tensor

from mmoom.memory.allocation_errors import if_it_fits, is_out_of_memory
from mmoom.memory.host_copies import copy_to_host
from mmoom.utils.objects import (
    ARRAYS,
    CONTAINERS,
    GENERATORS,
    can_change,
    generator_state,
    reachable,
    set_generator_state,
    slots_of,
)
from mmoom.utils.tensors import are_identical, is_small, is_strided, is_wrapper, write_into
from mmoom.utils.torch_private import version

_MOST_OBJECTS = 2**15
_PLAIN = frozenset({dict, list, set})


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
        # Two lists, since a pair for each would make Python collect garbage more often.
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._tensors: list[_TensorCopy] = []
        self._uncopied: list[tuple[Tensor, int]] = []
        self._slots: list[tuple[Any, dict[Any, Any]]] = []
        for item in objects:
            kind = type(item)
            if kind in _PLAIN or issubclass(kind, CONTAINERS):
                self._containers.append(item)
                self._contents.append(item.copy() if kind in _PLAIN else _contents_of(item))
            elif kind is tuple:
                continue
            elif issubclass(kind, ARRAYS):
                self._add(item, with_large)
            elif issubclass(kind, GENERATORS):
                self.generators.append((item, generator_state(item)))
            else:
                self.others.append(item)
                if slots := slots_of(item):
                    self._slots.append((item, slots))

    @classmethod
    def of(cls, root: Any, with_large: bool) -> Snapshot:
        return cls(reachable([root], most=_MOST_OBJECTS), with_large)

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
        for container, contents in zip(self._containers, self._contents):
            _refill(container, contents)
        for item, slots in self._slots:
            for slot, value in slots.items():
                slot.__set__(item, value)
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before
        for copy in self._tensors:
            copy.restore()
        for generator, state in self.generators:
            set_generator_state(generator, state)

    def _add(self, item: Any, with_large: bool) -> None:
        is_array = isinstance(item, np.ndarray)
        if is_array and not can_change(item):
            return
        if not (small := is_small(item)):
            self.large.append(item)
        if is_array:
            if small or with_large:
                self._arrays.append((item, item.copy()))
            return
        if (small or with_large) and not is_wrapper(item):
            try:
                return self._tensors.append(_TensorCopy(item, small and not self._on_host))
            except RuntimeError as error:  # such as a tensor that has escaped from `vmap`
                if is_out_of_memory(error):
                    raise
        self._uncopied.append((item, version(item)))


def _base_of(container: Any) -> Any:
    """A subclass's own methods may refuse a change, or alter what they are given."""
    return next(base for base in (OrderedDict, *CONTAINERS) if isinstance(container, base))


def _contents_of(container: Any) -> Any:
    base = _base_of(container)
    return dict(base.items(container)) if issubclass(base, dict) else [*base.__iter__(container)]


def _refill(container: Any, contents: Any) -> None:
    base, now = _base_of(container), _contents_of(container)
    parts = [(now, contents)]
    if issubclass(base, dict):
        parts.append((now.values(), contents.values()))
    if len(now) == len(contents) and all(all(map(operator.is_, *pair)) for pair in parts):
        return
    if base is set and set(now) == set(contents):  # filling it again could change its order
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, item in contents.items():
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, contents)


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
