"""Store the attributes that a run has changed, such as YOLOX's image size or a transform's RNG.

Attributes that it hasn't changed come from the config, which the user may edit before resuming.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from itertools import islice
from typing import Any, Collection, Dict, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from mmoom.resume.plain_data import Unstorable, decoded, encoded, fingerprint, is_structure
from mmoom.resume.private import persistent_buffers, unsaved_attributes
from mmoom.rollback.objects import (
    ATOMS,
    CONTAINERS,
    GENERATORS,
    generator_state,
    is_a,
    is_users,
    set_generator_state,
)
from mmoom.utils.tensors import is_strided
from mmoom.utils.torch_private import storage_id, storage_of

# Of a longer container only the first is looked at: reading all would copy a worker's memory.
_MOST_ITEMS = 1000
_ABSENT = object()
# mmdet's dense heads leave each step's assignments here, and no later step reads them.
# mmagic's transforms make their file backend on first use, also in a new process.
_SCRATCH = ('_raw_positive_infos', 'file_backend')

# By each holder's path: its `type`, the `values` to restore, and the `prints` of the others.
Stored = Dict[str, Dict[str, Any]]


class Changed(NamedTuple):
    path: str
    holder: Any
    names: list[str]


class Changes:
    """Build it before the run changes anything in `roots`, and before `restore`.

    outside: objects that aren't entered. always: names that count as changed in any case.
    """

    def __init__(
        self, roots: Mapping[str, Any], outside: Sequence[Any] = (), always: Collection[str] = ()
    ) -> None:
        self._roots, self._outside, self._always = roots, outside, always
        self._holder_ids: dict[str, int] = {}
        self._value_ids: dict[tuple[str, str], int] = {}
        self._prints: dict[tuple[str, str], int] = {}
        self.take_in_new_holders()

    def take_in_new_holders(self) -> None:
        """Their present attributes count as unchanged. Otherwise they could only be compared."""
        weights = self._weights()
        for path, holder in self.holders().items():
            if self._holder_ids.get(path) != id(holder):
                self._holder_ids[path] = id(holder)
                for name, value in _attributes(holder, weights).items():
                    self._value_ids[path, name] = id(value)
                    self._prints[path, name] = fingerprint(value)

    def holders(self) -> dict[str, Any]:
        """The objects whose attributes are watched, by their paths."""
        found, seen = {}, set(map(id, [*self._outside, *self._roots.values()]))
        for root in self._roots.items():
            pending = [root] if hasattr(root[1], '__dict__') else []
            for path, holder in pending:
                found[path] = holder
                for place, item in _parts_of(path, holder):
                    if id(item) not in seen:
                        seen.add(id(item))
                        pending.append((place, item))
        return found

    def prints(self) -> list[int]:
        holders = self.holders().values()
        return [fingerprint(value) for one in holders for value in _attributes(one).values()]

    def holds_a_running_iterator(self) -> bool:
        """The place of a Python generator can be neither read nor set."""
        values = [value for one in self.holders().values() for value in _attributes(one).values()]
        return any(inspect.isgenerator(item) for one in values for _, item in _items_in('', one))

    def find(self) -> list[Changed]:
        found, weights = [], self._weights()
        for path, holder in self.holders().items():
            names = [
                name
                for name, value in _attributes(holder, weights).items()
                if name in self._always or fingerprint(value) != self._prints.get((path, name))
            ]
            found += [Changed(path, holder, names)] if names else []
        return found

    def store(self, limit: int, changed: Sequence[Changed] | None = None, leak: str = '') -> Stored:
        """`limit` is in bytes. `leak` is the path of a value that must not come back."""
        stored = {}
        leaking = set(leak.replace('[', '.').split('.')[1:])
        for path, holder, names in self.find() if changed is None else changed:
            present = _attributes(holder)
            values = {name: present[name] for name in names if name in present}
            plain, is_whole = {}, id(holder) == self._holder_ids.get(path)
            for name, value in values.items() if is_whole else ():
                is_in_place = id(value) == self._value_ids.get((path, name))
                try:
                    is_leak = name in leaking and is_a(value, (*CONTAINERS, Tensor, np.ndarray))
                    data, size = encoded(value, 0 if is_leak else limit // 2)
                    plain[name], limit = (data, is_in_place), limit - size
                except Unstorable:
                    # A flag may say that this value has been made, so it must not come back alone.
                    is_whole &= is_in_place
            plain = plain if is_whole else {}
            prints = {name: fingerprint(values[name]) for name in values if name not in plain}
            stored[path] = dict(type=type(holder).__name__, values=plain, prints=prints)
        return stored

    def restore(self, stored: Stored, device: torch.device | None = None) -> list[str]:
        """Return the names of the attributes that still differ."""
        holders, differing = self.holders(), []
        for path, entry in stored.items():
            holder = holders.get(path)
            is_same = type(holder).__name__ == entry['type']
            present = _attributes(holder) if is_same else {}
            names = [
                name
                for name, stored_print in entry['prints'].items()
                if name not in present or fingerprint(present[name]) != stored_print
            ]
            values = None
            with suppress(Exception):
                values = {name: decoded(one[0], device) for name, one in entry['values'].items()}
            if values is None or not is_same:
                names += entry['values']
            else:
                for name, value in values.items():
                    is_in_place = entry['values'][name][1]
                    if not (is_in_place and _refilled(present.get(name, _ABSENT), value)):
                        setattr(holder, name, value)
            differing += [f'{entry["type"]}.{name}' for name in names]
        return differing

    def _weights(self) -> set[Any]:
        modules = [one for one in (*self._roots.values(), *self._outside) if is_a(one, nn.Module)]
        tensors = [one for module in modules for one in module.parameters()]
        for module in (one for root in modules for one in root.modules()):
            tensors += [getattr(module, name) for name in persistent_buffers(module)]
        return set(map(_memory_of, tensors)) - {None}


def unstored_names(stored: Stored) -> list[str]:
    return [f'{entry["type"]}.{name}' for entry in stored.values() for name in entry['prints']]


def _attributes(holder: Any, weights: Collection[Any] = ()) -> dict[str, Any]:
    """Without those that are views of the `weights`, which must stay views."""
    with suppress(Exception):  # a user's object can do anything when it is looked at
        found = unsaved_attributes(holder) if is_a(holder, nn.Module) else dict(vars(holder))
        for name in _SCRATCH:
            found.pop(name, None)
        return {name: value for name, value in found.items() if not _views(value, weights)}
    return {}


def _parts_of(path: str, holder: Any) -> list[tuple[str, Any]]:
    with suppress(Exception):
        children = dict(holder.named_children()) if is_a(holder, nn.Module) else {}
        values = {**_attributes(holder), **children}.items()
        items = [one for name, value in values for one in _items_in(f'{path}.{name}', value)]
        return [(place, item) for place, item in items if _has_state(item, holder)]
    return []


def _views(value: Any, weights: Collection[Any]) -> bool:
    return bool(weights) and any(_memory_of(item) in weights for _, item in _items_in('', value))


def _memory_of(item: Any) -> Any:
    is_plain = is_a(item, Tensor) and not nn.parameter.is_lazy(item) and is_strided(item)
    return storage_id(storage_of(item)) if is_plain else None


def _items_in(path: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if not is_a(value, (list, tuple, dict)):
        yield from [] if type(value) in ATOMS else [(path, value)]
    elif depth:
        items = dict.items(value) if is_a(value, dict) else enumerate(value)
        for key, item in islice(items, _MOST_ITEMS if len(value) <= _MOST_ITEMS else 1):
            yield from _items_in(f'{path}[{key}]', item, depth - 1)


def _has_state(item: Any, holder: Any) -> bool:
    """A library's objects, such as loggers and connections, are no part of the training."""
    kind = type(item)
    if not kind.__dictoffset__ or is_structure(kind) or is_a(item, (type, Tensor)):
        return False
    if is_a(item, (nn.Module, Dataset, Sampler)) or (
        callable(item) and not inspect.isroutine(item)
    ):
        return True
    package, own = (str(one.__module__).partition('.')[0] for one in (kind, type(holder)))
    return is_users(kind.__module__, frozenset([package if package.startswith('mm') else own]))


def _refilled(present: Any, value: Any) -> bool:
    """Other objects may hold the same one, so it is changed in place, as the run changed it."""
    if type(present) is not type(value):
        return False
    if is_a(value, GENERATORS):
        set_generator_state(present, generator_state(value))
    elif is_a(value, CONTAINERS):
        present.clear()
        (present.update if is_a(value, (dict, set)) else present.extend)(value)
    elif is_a(value, (Tensor, np.ndarray)) and present.shape == value.shape:
        (present.detach() if is_a(value, Tensor) else present)[...] = value
    else:
        return False
    return True
