"""Read and rebuild the objects with named fields in which libraries hand over a batch."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from types import SimpleNamespace
from typing import Any, Iterator, Mapping

from torch import Tensor, nn

from mmoom.utils.trees import with_items


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    """Those of a mapping, a named tuple, a dataclass, or an object that moves to a device."""
    if isinstance(value, (Tensor, list, str, nn.Module, type)):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, '_asdict') else None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_batch = isinstance(value, SimpleNamespace) or any(
        hasattr(type(value), method) for method in ('to', 'pin_memory')
    )
    return getattr(value, '__dict__', None) if is_batch else None


def with_fields(record: Any, fields: dict[Any, Any]) -> Any:
    """A copy of the record, of the same type, with these values."""
    if isinstance(record, tuple):
        return with_items(record, list(fields.values()))
    # A shallow copy of any other mapping would share its items with the original.
    if isinstance(record, Mapping) and not isinstance(record, (dict, UserDict)):
        return type(record)(fields)  # type: ignore[call-arg]
    copied = copy.copy(record)
    for name, value in fields.items():
        if isinstance(copied, (dict, UserDict)):
            copied[name] = value
        else:
            object.__setattr__(copied, name, value)  # a dataclass may be frozen
    return copied


def children_of(value: Any) -> Mapping[Any, Any] | None:
    """A list's or a tuple's items by their index, or else the named fields. None for a leaf."""
    return dict(enumerate(value)) if isinstance(value, (list, tuple)) else named_fields(value)


def values_in(value: Any, depth: int = 16) -> Iterator[Any]:
    """The leaves of nested lists, tuples and records. The depth ends a cycle."""
    if not depth or (children := children_of(value)) is None:
        yield value
        return
    for item in children.values():
        yield from values_in(item, depth - 1)
