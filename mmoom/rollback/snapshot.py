"""A copy of containers, tensors, arrays and random generators, which can be put back in place."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from typing import Any, Iterable

import numpy as np
import torch
from torch import Tensor

from mmoom.rollback.objects import (
    CONTAINERS,
    GENERATORS,
    can_change,
    generator_state,
    is_a,
    reachable,
    set_generator_state,
    slots_of,
)
from mmoom.rollback.tensor_copies import TensorCopies
from mmoom.utils.tensors import is_small

_MOST_OBJECTS = 2**15


class Snapshot(TensorCopies):
    """Takes objects as `reachable` lists them.

    Copying images or weights at every step would be slow, so large values are copied on request.
    Those go to the host, and with `on_host` so do the small ones.
    """

    def __init__(self, objects: Iterable[Any], with_large: bool, on_host: bool = False) -> None:
        self.generators: list[tuple[Any, Any]] = []
        self.others: list[Any] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._slots: list[tuple[Any, dict[Any, Any]]] = []
        tensors, arrays = [], []
        for item in objects:
            if is_a(item, CONTAINERS):
                self._containers.append((item, _contents_of(item)))
            elif is_a(item, Tensor):
                tensors.append(item)
            elif is_a(item, np.ndarray):
                arrays.append(item)
            elif is_a(item, GENERATORS):
                self.generators.append((item, generator_state(item)))
            else:
                self.others.append(item)
                self._slots.append((item, slots_of(item)))
        super().__init__(tensors, with_large, on_host)
        arrays = list(filter(can_change, arrays))
        self.large += [array for array in arrays if not is_small(array)]
        self._arrays = [(array, array.copy()) for array in arrays if with_large or is_small(array)]

    @classmethod
    def of(cls, root: Any, with_large: bool) -> Snapshot:
        return cls(reachable([root], most=_MOST_OBJECTS), with_large)

    @torch.no_grad()
    def restore(self) -> None:
        """Values are written only where they differ, since a batch may be in read-only memory."""
        for container, contents in self._containers:
            _refill(container, contents)
        for item, slots in self._slots:
            for slot, value in slots.items():
                slot.__set__(item, value)
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before
        super().restore()
        for generator, state in self.generators:
            set_generator_state(generator, state)


@functools.lru_cache(maxsize=4096)
def _base_of(kind: type) -> Any:
    """A subclass's own methods may refuse a change, or alter what they are given."""
    return next(base for base in (OrderedDict, *CONTAINERS) if issubclass(kind, base))


def _contents_of(container: Any) -> list[Any]:
    """Of a dict, its keys and then its values."""
    kind: type = type(container)
    base = _base_of(kind)
    return [*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ())]


def _refill(container: Any, contents: list[Any]) -> None:
    kind: type = type(container)
    base, now = _base_of(kind), _contents_of(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    if base is set and set(now) == set(contents):  # filling it again could change its order
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, item in zip(contents, contents[len(contents) // 2 :]):
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, contents)
