"""Turn a value into built-in types, which a checkpoint can hold and load without running code."""

from __future__ import annotations

import marshal
import random
import sys
import zlib
from collections import Counter, OrderedDict, deque
from contextlib import suppress
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, nn

from mmoom.rollback.forward_state import RandomState
from mmoom.rollback.objects import ATOMS, generator_state, is_a, set_generator_state
from mmoom.utils.tensors import is_strided
from mmoom.utils.torch_private import version

MIB = 2**20
_BYTES_AN_ITEM = 64
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_GENERATORS: dict[str, tuple[type, Callable[[], Any]]] = {
    'Random': (random.Random, random.Random),
    'RandomState': (np.random.RandomState, np.random.RandomState),
    'numpy.Generator': (np.random.Generator, np.random.default_rng),
    'torch.Generator': (torch.Generator, torch.Generator),
}


class Unstorable(Exception):
    """The value is too large, or holds an object that isn't data."""


def encoded(value: Any, limit: int = MIB) -> tuple[Any, int]:
    """The plain form, and about how many bytes it takes."""
    encoder = _Encoder(limit, is_strict=True)
    return encoder.run(value), limit - encoder.left


def fingerprint(value: Any) -> int:
    """Equal for equal data, in any process. A large value equals only itself, unchanged."""
    try:
        plain = _Encoder(MIB, is_strict=False).run(value)
    except Unstorable:
        plain = [id(value)]
        with suppress(Exception):
            plain.append(version(value) if is_a(value, Tensor) else len(value))
    return zlib.crc32(marshal.dumps(plain, 2))  # later versions also write which items are shared


def decoded(plain: Any, device: torch.device | None = None) -> Any:
    """Tensors that were on an accelerator go to `device`."""
    if type(plain) in ATOMS:
        return plain
    tag, *parts = plain
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decoded(item, device) for item in parts)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decoded(key): decoded(item, device) for key, item in parts})
    if tag in _GENERATORS:
        set_generator_state(generator := _GENERATORS[tag][1](), decoded(parts[0]))
        return generator
    if tag == 'deque':
        return deque(decoded(parts[0], device), parts[1])
    if tag == 'array':
        data, dtype, shape, is_scalar = parts
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array[()] if is_scalar else array
    if tag == 'tensor':
        data, dtype, shape, is_on_host = parts
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device='cpu')
        _bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
        return tensor if is_on_host else tensor.to(device)
    kind = getattr(sys.modules.get(parts[0]), parts[1], None)
    if not (isinstance(kind, type) and is_structure(kind)):
        raise Unstorable(f'{parts[0]}.{parts[1]}')
    item: Any = object.__new__(kind)
    vars(item).update(decoded(parts[2], device))
    return item


def is_structure(kind: type) -> bool:
    """A toolbox's boxes, masks and samples, which only hold data."""
    module = str(kind.__module__)
    return module.startswith('mm') and '.structures.' in module


def stored_rng(state: RandomState) -> dict[str, Any]:
    """Python's state is packed, since every batch carries one."""
    values = dict(state.values)
    kind, numbers, gauss = values['python']
    values['python'] = kind, np.array(numbers, np.uint32), gauss
    return {name: encoded(value)[0] for name, value in values.items()}


def loaded_rng(stored: dict[str, Any], device: torch.device) -> RandomState:
    state = RandomState(device)
    state.values.update({name: decoded(plain) for name, plain in stored.items()})
    kind, numbers, gauss = state.values['python']
    state.values['python'] = kind, tuple(numbers.tolist()), gauss
    return state


class _Encoder:
    """Unless it `is_strict`, an object that isn't data stands for its type."""

    def __init__(self, limit: int, is_strict: bool) -> None:
        self.left, self._is_strict = limit, is_strict

    def run(self, value: Any) -> Any:
        try:
            return self._visit(value)
        except Exception:  # such as a value that holds itself, or a tensor of a rare kind
            raise Unstorable from None

    def _visit(self, item: Any) -> Any:
        kind = type(item)
        self._spend(len(item) if kind in (str, bytes) else 0)
        if kind in ATOMS:
            return item
        if self._is_one_of(kind, _SEQUENCES):
            items = list(map(self._visit, item))
            return kind.__name__, *(sorted(items, key=repr) if kind in (set, frozenset) else items)
        if self._is_one_of(kind, _MAPPINGS):
            pairs = [(self._visit(key), self._visit(value)) for key, value in item.items()]
            return kind.__name__, *pairs
        if kind is deque:
            return 'deque', self._visit(list(item)), item.maxlen
        if is_a(item, (np.ndarray, np.generic)) and item.dtype.kind not in 'OV':
            self._spend(item.nbytes)
            return 'array', item.tobytes(), item.dtype.str, item.shape, is_a(item, np.generic)
        if is_a(item, Tensor) and not is_a(item, nn.Parameter) and is_strided(item):
            self._spend(item.numel() * item.element_size())
            data = _bytes_of(item.detach().cpu().contiguous()).tobytes()
            dtype = str(item.dtype).rpartition('.')[2]
            return 'tensor', data, dtype, tuple(item.shape), item.device.type == 'cpu'
        for tag, (generator, _) in _GENERATORS.items():
            if kind is generator:
                return tag, self._visit(generator_state(item))
        if is_structure(kind):
            return 'structure', kind.__module__, kind.__name__, self._visit(vars(item))
        if self._is_strict:
            raise Unstorable
        return (kind.__name__,)

    def _is_one_of(self, kind: type, kinds: dict[str, Any]) -> bool:
        """A subclass can be compared, but not built again."""
        if self._is_strict:
            return kinds.get(kind.__name__) is kind
        return issubclass(kind, tuple(kinds.values()))

    def _spend(self, size: int) -> None:
        self.left -= size + _BYTES_AN_ITEM
        if self.left < 0:
            raise Unstorable


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.zeros(0, np.uint8)
