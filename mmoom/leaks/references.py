"""What an object refers to and how big it is, without running any of the user's code.

This module uses `type(x)` and the methods of built-in types, because `isinstance`, `getattr`, `len`
and iteration can run a property, start a lazy import or add a key to a `defaultdict`.
"""

from __future__ import annotations

import gc
import re
import sys
import types
import weakref
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any, Iterator

import numpy as np
import torch

from mmoom.rollback.objects import is_a
from mmoom.utils.torch_private import local_shard

# The size of a longer container is estimated from this many evenly spaced items.
SAMPLE = 128
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, deque, set, frozenset)
_SCALARS = frozenset(map(id, (str, bytes, bytearray, int, float, complex, bool, type(None))))
_OPAQUE = (types.ModuleType, types.CodeType, types.BuiltinFunctionType, weakref.ref)
_MODULE_TABLES = ('_modules', '_parameters', '_buffers')
_GENERIC_BOUND_NAME = re.compile(r'_?(max_?(len|length|size|items)|capacity)')
_BOUND_WORD = re.compile(r'max|size|len|limit|capacity')


def is_scalar(value: Any) -> bool:
    return id(type(value)) in _SCALARS


def attributes(value: Any) -> dict[Any, Any]:
    try:
        lookup: Any = type if is_a(value, type) else object
        found = lookup.__getattribute__(value, '__dict__')
    except Exception:
        return {}
    return found.copy() if type(found) in (dict, types.MappingProxyType) else {}


def length(value: Any) -> int | None:
    """The number of items, if it is a container."""
    if is_a(value, _CONTAINERS):
        return next(kind.__len__(value) for kind in _CONTAINERS if is_a(value, kind))
    return None


def items(value: Any, stride: int) -> list[tuple[str, Any]]:
    """Every `stride`th item of a container, with the subscript that leads to it."""
    if is_a(value, dict):
        found = []
        for key, item in list(islice(dict.items(value), 0, None, stride)):
            found.append((f'[{key!r:.60}]' if is_scalar(key) else '[...]', item))
            if not is_scalar(key):
                found.append(('.keys()', key))
        return found
    kind = next(kind for kind in _CONTAINERS if is_a(value, kind))
    chosen = list(islice(kind.__iter__(value), 0, None, stride))
    return [(f'[{index * stride}]', item) for index, item in enumerate(chosen)]


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """(path suffix, object) for each reference other than items. Unnamed ones have no suffix."""
    if is_a(value, _OPAQUE):
        return
    named = attributes(value)
    if is_a(value, torch.nn.Module):
        for table in _MODULE_TABLES:
            named.update(named.pop(table, {}))
    for name, member in named.items():
        if type(name) is str:
            yield f'[{name}]' if name.isdigit() else f'.{name}', member
    if type(value) is types.FunctionType:
        yield '.__defaults__', value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with suppress(ValueError):  # The variable has no value yet.
                yield f'.<closure>.{name}', cell.cell_contents
    elif is_a(value, np.ndarray):
        yield '', np.ndarray.base.__get__(value)
    elif not is_a(value, (*_CONTAINERS, type, torch.Tensor, torch.nn.Module)):
        # Slots, bound methods, partials, lru_cache and the frames of a kept exception.
        for member in gc.get_referents(value)[: 64 * SAMPLE]:
            is_own_dict = type(member) is dict and named and member.keys() == named.keys()
            if not is_own_dict and not is_scalar(member) and not is_a(member, type):
                yield '', member


def storage(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and size of a tensor's storage. A small view keeps all of it alive."""
    # torch 1.13 has only storage(), which later versions warn about.
    method = getattr(torch.Tensor, 'untyped_storage', torch.Tensor.storage)
    block = method(local_shard(tensor))
    return block.data_ptr(), block.nbytes()


def own_bytes(value: Any) -> int:
    """The size of anything but a tensor, without what it refers to."""
    if is_a(value, np.ndarray):
        return np.ndarray.__sizeof__(value)
    if is_scalar(value):
        return sys.getsizeof(value)
    return 64 + 16 * (length(value) or 0)


def is_self_bounding(value: Any) -> bool:
    """Whether the container removes old items by itself."""
    if is_a(value, deque):
        return vars(deque)['maxlen'].__get__(value) is not None
    if type(value).__name__ == '_lru_cache_wrapper':
        return type(value).cache_info(value).maxsize is not None
    return False


def is_within_stated_bound(value: Any, name: str, owner: Any) -> bool:
    """For `results_cache`, the owner may have `max_cached_images`, `cache_size` or `maxlen`."""
    count = length(value)
    if count is None:
        return False
    noun = re.findall(r'[a-z]{4,}', name.lower())[-1:]
    for key, bound in attributes(owner).items():
        if type(bound) is int and type(key) is str and count <= bound:
            related = noun and noun[0] in key and _BOUND_WORD.search(key)
            if related or _GENERIC_BOUND_NAME.fullmatch(key):
                return True
    return False
