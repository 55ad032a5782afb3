"""Tensors inside nested lists, tuples and dicts."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator

from torch import Tensor


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_children(function: Callable[[Any], Any], tree: Any) -> Any:
    """A container of the same type with `function` applied to each item. A leaf is unchanged."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = function(item)
        return mapped
    if isinstance(tree, (list, tuple)):
        return with_items(tree, [function(item) for item in tree])
    return tree


def with_items(sequence: Any, items: list[Any]) -> Any:
    """A list or tuple of the same type, which may be a named tuple."""
    return type(sequence)(*items) if hasattr(sequence, '_fields') else type(sequence)(items)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Copy the containers. A repeated tensor is mapped once, as attention checks `q is k`."""
    return _map_tensors(function, {}, tree)


def _map_tensors(function: Callable[[Tensor], Any], done: dict[int, Any], tree: Any) -> Any:
    if not isinstance(tree, Tensor):
        return map_children(lambda item: _map_tensors(function, done, item), tree)
    if id(tree) not in done:
        done[id(tree)] = function(tree)
    return done[id(tree)]
