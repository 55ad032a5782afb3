"""Turn tensors, data samples and their containers into JSON and raw bytes, and back.

Unlike pickle, decoding imports nothing and calls nothing that the data names.
"""

from __future__ import annotations

import os
import sys
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from mmoom.utils.tensors import is_strided

_SEQUENCES: dict[str, Any] = dict(list=list, tuple=tuple, set=set)


def encode(item: Any, store: Callable[[np.ndarray], str]) -> Any:
    """`store` takes bytes, and returns their name. What is no data becomes its type's name."""
    if isinstance(item, (np.ndarray, np.generic)) and not item.dtype.hasobject:
        data = store(np.ascontiguousarray(item).reshape(-1).view(np.uint8))
        kind = 'array' if isinstance(item, np.ndarray) else 'scalar'
        return dict(kind=kind, dtype=item.dtype.str, shape=item.shape, data=data)
    if item is None or isinstance(item, (bool, int, float, str)):
        return item
    if isinstance(item, Tensor) and is_strided(item):
        flat = torch.empty(item.shape, dtype=item.dtype).copy_(item.detach()).reshape(-1)
        data = store(flat.view(torch.uint8).numpy())
        return dict(kind='tensor', dtype=str(item.dtype), shape=item.shape, data=data)
    if isinstance(item, Mapping):
        return dict(kind='dict', items=[[encode(x, store) for x in pair] for pair in item.items()])
    for kind, base in _SEQUENCES.items():
        if isinstance(item, base):
            return dict(kind=kind, items=[encode(one, store) for one in item])
    if _holds_data(type(item)) and hasattr(item, '__dict__'):
        names = dict(module=type(item).__module__, name=type(item).__name__)
        return dict(kind='object', **names, fields=encode(vars(item), store))
    return os.fspath(item) if isinstance(item, os.PathLike) else type(item).__name__


def decode(item: Any, load: Callable[[str], bytes]) -> Any:
    if not isinstance(item, dict):
        return item
    kind = item['kind']
    if kind == 'dict':
        return {decode(key, load): decode(value, load) for key, value in item['items']}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(one, load) for one in item['items'])
    if kind == 'object':
        made = _new(item['module'], item['name'])
        vars(made).update(decode(item['fields'], load))
        return made
    data = bytearray(load(item['data']))
    if kind == 'tensor':
        dtype = vars(torch)[item['dtype'].rpartition('.')[2]]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.reshape(item['shape']).clone()
    array = np.frombuffer(data, item['dtype']).reshape(item['shape'])
    return array if kind == 'array' else array[()]


def _holds_data(kind: Any) -> bool:
    """Data samples and boxes can be moved to a device, and masks turned into tensors."""
    if not isinstance(kind, type) or issubclass(kind, (nn.Module, Tensor)):
        return False
    is_holder = hasattr(kind, 'to') or hasattr(kind, 'to_tensor') or is_dataclass(kind)
    return (is_holder or kind is SimpleNamespace) and not hasattr(kind, '__del__')


def _new(module: str, name: str) -> Any:
    kind: Any = getattr(sys.modules.get(module), '__dict__', {}).get(name)
    if not _holds_data(kind):
        raise ValueError(
            f'it holds a {module}.{name}, which is no class of data that the config imports. If '
            'it is one of yours, add its module to custom_imports'
        )
    return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
