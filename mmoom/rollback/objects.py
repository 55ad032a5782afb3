"""Find the containers, tensors and random generators that an object holds."""

from __future__ import annotations

import copy
import functools
import operator
import random
import sys
import sysconfig
import weakref
from collections import UserDict, UserList, deque
from contextlib import suppress
from dataclasses import is_dataclass
from inspect import ismemberdescriptor
from types import SimpleNamespace
from typing import Any, Callable, Collection, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from mmoom.utils.trees import leaves, map_children

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
CONTAINERS = (dict, list, set, deque)
ARRAYS = (Tensor, np.ndarray)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

# Their objects are loggers, runners and the like, whose changes are no part of a step.
_FRAMEWORKS = ('builtins', 'torch', 'mmengine', 'mmoom')
_TRAINERS = ('lightning', 'pytorch_lightning', 'transformers')  # users subclass their Trainer
_INSTALLED = sysconfig.get_path('stdlib')
_HOLDERS = (SimpleNamespace, UserDict, UserList, Optimizer, torch.quasirandom.SobolEngine)
# With more objects than this, an attribute is a log or a dataset, and only its top is looked at.
_MOST_OBJECTS = 4096
_PLAIN_CONTAINERS = frozenset({dict, list, set, tuple})
_SKIPPED = ATOMS | set(weakref.ProxyTypes)


def is_a(item: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask the object for its class, which a proxy may fail to answer."""
    return issubclass(type(item), kinds)


def reachable(
    roots: Iterable[Any],
    packages: frozenset[str] = frozenset(),
    stop_at: Collection[int] = (),
    most: int = _MOST_OBJECTS,
) -> list[Any]:
    """The roots and all that they hold, but for plain values. Modules are listed, and not entered.

    An object of an installed library is entered if it holds tensors by design, or is of `packages`.
    """
    pending, found = list(roots), {}
    for item in pending:
        kind: Any = type(item)
        if kind in _SKIPPED or (key := id(item)) in found or key in stop_at:
            continue
        found[key] = item
        if kind in _PLAIN_CONTAINERS:  # most are, and every step walks a batch
            if len(pending) + len(item) <= most:
                pending += item.values() if kind is dict else item
            continue
        base, keeps_state = _ways_in(kind, packages)
        if base is not None and len(pending) + base.__len__(item) <= most:
            pending += dict.values(item) if base is dict else base.__iter__(item)
        if keeps_state:
            pending += fields_of(item)
    return list(found.values())


def fields_of(item: Any) -> list[Any]:
    """Its dict of attributes, or else the values of its slots."""
    if type(item).__dictoffset__:
        return [object.__getattribute__(item, '__dict__')]
    return list(slots_of(item).values())


def slots_of(item: Any) -> dict[Any, Any]:
    """By their descriptors."""
    found = {}
    kind: Any = type(item)
    for slot in _slots_in(kind):
        with suppress(AttributeError):  # not assigned yet
            found[slot] = slot.__get__(item)
    return found


@functools.lru_cache(maxsize=4096)
def _slots_in(kind: Any) -> list[Any]:
    owners = [one for one in kind.__mro__ if '__slots__' in vars(one) and is_users(one.__module__)]
    return [slot for one in owners for slot in vars(one).values() if ismemberdescriptor(slot)]


@functools.lru_cache(maxsize=4096)
def _ways_in(kind: type, packages: frozenset[str]) -> tuple[Any, bool]:
    base = next((one for one in (*CONTAINERS, tuple) if issubclass(kind, one)), None)
    return base, _keeps_state(kind, packages)


def _keeps_state(kind: type, packages: frozenset[str]) -> bool:
    if issubclass(kind, (nn.Module, type, Dataset, DataLoader, *ARRAYS, *GENERATORS)):
        return False
    if any(
        one.__name__ == 'Trainer' and one.__module__.startswith(_TRAINERS) for one in kind.__mro__
    ):
        return False
    if issubclass(kind, _HOLDERS) or hasattr(kind, 'to'):  # as data samples and boxes have
        return True
    return is_users(kind.__module__, packages) or (
        is_dataclass(kind) and not str(kind.__module__).startswith(_FRAMEWORKS)
    )


def is_users(module: Any, packages: frozenset[str] = frozenset()) -> bool:
    package = str(module).partition('.')[0]
    if package in _FRAMEWORKS or package in sys.builtin_module_names:
        return False
    file = str(getattr(sys.modules.get(module), '__file__', ''))
    return package in packages or not (file.startswith(_INSTALLED) or '-packages' in file)


def copy_with(change: Callable[[Tensor], Tensor], root: Any) -> Any:
    """A copy of `root` with each tensor changed. Only the objects that hold one are copied."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item  # for an object that holds itself
            done[id(item)] = rebuild(item)
        return done[id(item)]

    def rebuild(item: Any) -> Any:
        if is_a(item, Tensor):
            return change(item)
        if isinstance(item, (dict, list, tuple)):
            mapped = map_children(visit, item)
            return item if all(map(operator.is_, leaves(mapped), leaves(item))) else mapped
        is_holder = isinstance(item, nn.Module) or _keeps_state(type(item), _packages_of(item))
        if not is_holder or not hasattr(item, '__dict__') or visit(vars(item)) is vars(item):
            return item
        copied = copy.copy(item)
        vars(copied).update(visit(vars(item)))
        return copied

    try:
        return visit(root)
    finally:
        done.clear()  # these functions refer to each other, so only a collection would free it


def _packages_of(item: Any) -> frozenset[str]:
    return frozenset([str(type(item).__module__).partition('.')[0]])


def can_change(array: np.ndarray) -> bool:
    """A mapped file may be larger than the memory, and is data rather than state."""
    return array.flags.writeable and not isinstance(array, np.memmap) and not array.dtype.hasobject


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):  # it has none
        return None
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
