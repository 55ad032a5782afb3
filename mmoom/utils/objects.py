"""Find the containers, tensors and random generators that an object holds."""

from __future__ import annotations

import functools
import random
import sys
import sysconfig
from collections import UserDict, UserList, deque
from dataclasses import is_dataclass
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Callable, Collection, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
CONTAINERS = (dict, list, set, deque)
ARRAYS = (Tensor, np.ndarray)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

# Their objects are loggers, runners and the like, whose changes are no part of a step.
_FRAMEWORKS = ('builtins', 'torch', 'mmengine', 'mmoom')
_INSTALLED = sysconfig.get_path('stdlib')
_HOLDERS = (SimpleNamespace, UserDict, UserList, Optimizer)
# Longer containers are logs or datasets.
_MOST_ITEMS = 256


def reachable(
    roots: Iterable[Any],
    packages: frozenset[str] = frozenset(),
    stop_at: Collection[int] = (),
    most_items: float = _MOST_ITEMS,
) -> list[Any]:
    """The roots and all that they hold, but for plain values. Modules are listed, and not entered.

    An object of an installed library is entered if it holds tensors by design, or is of `packages`.
    """
    pending, found, seen = list(roots), [], set(stop_at)
    for item in pending:
        kind: Any = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen.add(id(item))
        found.append(item)
        has_items, keeps_state = _ways_in(kind, packages)
        if has_items and len(item) <= most_items:
            pending += item.values() if isinstance(item, dict) else item
        if keeps_state and hasattr(item, '__dict__'):
            pending.append(vars(item))
    return found


@functools.lru_cache(maxsize=4096)
def _ways_in(kind: type, packages: frozenset[str]) -> tuple[bool, bool]:
    return issubclass(kind, (*CONTAINERS, tuple)), _keeps_state(kind, packages)


def _keeps_state(kind: type, packages: frozenset[str]) -> bool:
    if issubclass(kind, (nn.Module, type, *ARRAYS, *GENERATORS)):
        return False
    if issubclass(kind, _HOLDERS) or hasattr(kind, 'to'):  # as data samples and boxes have
        return True
    return _is_users(kind.__module__, packages) or (
        is_dataclass(kind) and not str(kind.__module__).startswith(_FRAMEWORKS)
    )


def _is_users(module: Any, packages: frozenset[str] = frozenset()) -> bool:
    package = str(module).partition('.')[0]
    if package in _FRAMEWORKS or package in sys.builtin_module_names:
        return False
    file = str(getattr(sys.modules.get(module), '__file__', ''))
    return package in packages or not (file.startswith(_INSTALLED) or '-packages' in file)


def variables_of(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """What a function uses beside its arguments, also through the user's functions it calls."""
    pending: list[tuple[str, Any]] = [('self', function)]
    seen = set()
    for name, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is functools.partial:
            pending += [(name, value.func), ('args', value.args), *value.keywords.items()]
        elif type(value) is MethodType:
            pending += [('self', value.__self__), (name, value.__func__)]
        elif type(value) is not FunctionType:
            yield name, value
        else:
            pending += _used_by(value)


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if _is_users(function.__globals__.get('__name__')):
        yield 'defaults', function.__defaults__
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            used = [name for name in code.co_names if name in function.__globals__]
            yield from ((name, function.__globals__[name]) for name in used)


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
