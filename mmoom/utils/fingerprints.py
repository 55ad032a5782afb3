"""Tell whether some values have changed, without keeping a copy of them."""

from __future__ import annotations

import zlib
from collections import defaultdict
from typing import Any, Hashable, Iterable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import torch
from torch import Tensor

from mmoom.utils.objects import ATOMS, CONTAINERS, GENERATORS, generator_state
from mmoom.utils.tensors import bits, values_of
from mmoom.utils.torch_private import outside_modes, version

Key = TypeVar('Key', bound=Hashable)
_SUMMED_AT_ONCE = 2**20


@torch.no_grad()
def fingerprints(groups: Mapping[Key, Iterable[Any]]) -> dict[Key, list[Any]]:
    """An entry for each object, as `reachable` lists them. It waits once for each device."""
    prints: dict[Key, list[Any]] = {key: [] for key in groups}
    unread: dict[object, list[tuple[list[Any], Tensor]]] = defaultdict(list)
    for key, objects in groups.items():
        for item in objects:
            if not isinstance(item, Tensor) or (values := values_of(item)) is None:
                prints[key].append(_describe(item))
            else:
                entry = [values.shape, values.dtype, version(item)]
                prints[key].append(entry)
                if values.device.type == 'cpu':
                    with outside_modes():  # which would take longer than the checksum
                        entry.append(zlib.crc32(bits(values).contiguous().numpy().data))
                else:  # integers are summed without rounding
                    parts = bits(values).reshape(-1).split(_SUMMED_AT_ONCE)
                    unread[values.device] += [(entry, part.sum()) for part in parts]
    for pairs in unread.values():
        for (entry, _), checksum in zip(pairs, torch.stack([sum_ for _, sum_ in pairs]).tolist()):
            entry.append(checksum)
    return prints


def holds_an_iterator(objects: Sequence[Any]) -> bool:
    """Its place can be neither read nor put back. Files are iterators too, but models only log."""
    return any(isinstance(item, Iterator) and not hasattr(item, 'write') for item in objects)


def _describe(item: Any) -> Any:
    if isinstance(item, (*CONTAINERS, tuple)):
        items = item.values() if isinstance(item, dict) else item
        return [one if _is_a_value(one) else None for one in items]
    if isinstance(item, np.ndarray):
        return item.shape, zlib.crc32(item.tobytes())
    if isinstance(item, GENERATORS):
        state = generator_state(item)
        return state.tolist() if isinstance(state, Tensor) else repr(state)
    return None


def _is_a_value(item: Any) -> bool:
    return type(item) in ATOMS or isinstance(item, np.generic)
