"""Tell whether some values have changed, without keeping a copy of them."""

from __future__ import annotations

import ctypes
import zlib
from collections import defaultdict
from typing import Any, Dict, Hashable, Iterable, Iterator, List, Mapping, Sequence, Tuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mmoom.rollback.objects import (
    ATOMS,
    CONTAINERS,
    GENERATORS,
    can_change,
    generator_state,
    is_a,
    slots_of,
)
from mmoom.utils.tensors import bits, values_of
from mmoom.utils.torch_private import outside_modes, version

Key = TypeVar('Key', bound=Hashable)
_SUMMED_AT_ONCE = 2**20
_Unread = Dict[object, List[Tuple[List[Any], Tensor]]]  # by device: entries, and their checksums


@torch.no_grad()
def fingerprints(groups: Mapping[Key, Iterable[Any]]) -> dict[Key, list[Any]]:
    """An entry for each object, as `reachable` lists them. It waits once for each device.

    Two can be compared only while the objects of both are alive.
    """
    prints: dict[Key, list[Any]] = {key: [] for key in groups}
    unread: _Unread = defaultdict(list)
    for key, objects in groups.items():
        for item in objects:
            try:
                prints[key].append(_describe(item, unread))
            except Exception as error:  # such as a tensor that has escaped from `vmap`
                if 'out of memory' in str(error):
                    raise
                prints[key].append(None)
    for pairs in unread.values():
        for (entry, _), checksum in zip(pairs, torch.stack([sum_ for _, sum_ in pairs]).tolist()):
            entry.append(checksum)
    return prints


def holds_an_iterator(objects: Sequence[Any]) -> bool:
    """Its place can be neither read nor put back. Files are iterators too, but models only log."""
    return any(is_a(item, Iterator) and not hasattr(type(item), 'write') for item in objects)


def _describe(item: Any, unread: _Unread) -> Any:
    if is_a(item, Tensor):
        return _describe_tensor(item, unread)
    if is_a(item, (*CONTAINERS, tuple)):
        return list(map(_identity, dict.values(item) if is_a(item, dict) else item))
    if is_a(item, np.ndarray) and can_change(item):
        return item.shape, zlib.crc32(np.ascontiguousarray(item).view(np.uint8).data)
    if is_a(item, GENERATORS):
        state = generator_state(item)
        return state.tolist() if isinstance(state, Tensor) else repr(state)
    return list(map(_identity, slots_of(item).values()))


def _describe_tensor(tensor: Tensor, unread: _Unread) -> Any:
    if (values := values_of(tensor)) is None:
        return None
    entry = [values.shape, values.dtype, version(tensor)]
    if values.device.type == 'cpu':
        with outside_modes():  # which would take longer than the checksum
            entry.append(_checksum(bits(values).contiguous()))
    else:  # integers are summed without rounding
        parts = bits(values).reshape(-1).split(_SUMMED_AT_ONCE)
        unread[values.device] += [(entry, part.sum()) for part in parts]
    return entry


def _checksum(words: Tensor) -> int:
    """After `numpy()` a storage can't be resized, which FSDP does to its gathered weights."""
    size, address = words.numel() * words.element_size(), words.data_ptr()
    return zlib.crc32((ctypes.c_char * size).from_address(address)) if address else 0


def _identity(item: Any) -> Any:
    if type(item) in ATOMS or is_a(item, (np.generic, torch.dtype, torch.device)):
        return item
    # A container has an entry of its own, and TorchScript makes a new one each time it is asked.
    return None if is_a(item, (*CONTAINERS, tuple)) else id(item)
