"""split_on_oom."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
from enum import Enum
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmoom.batch.base import Part
from mmoom.batch.records import children_of
from mmoom.errors import TrainingStopped
from mmoom.events.journal import Journal
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.oom.evaluation import Evaluator, Inference
from mmoom.utils.trees import with_items

# Kept if equal in all parts. A number is not: it may be a count or a sum over its part.
_LABELS = (type(None), str, bytes, Enum, torch.dtype, torch.device)


def split_on_oom(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an inference function, so that it runs its batch in parts when memory runs out.

    Each argument must have one row or item per sample, or be a plain value, and so must each
    result. The function must treat samples independently, as a model in eval mode does.
    """
    owner = getattr(function, '__self__', function)
    journal = Journal(logging.getLogger('mmoom'), None)
    journal.phase = getattr(function, '__qualname__', type(function).__name__)
    evaluator = Evaluator(
        owner if isinstance(owner, nn.Module) else nn.Module(), journal, may_move=False
    )

    @functools.wraps(function, updated=())
    def splitting(*args: Any, **kwargs: Any) -> Any:
        journal.iteration += 1
        return evaluator(_Call(function, Arguments(args, kwargs)))

    return splitting


class _Call(Inference):
    def __init__(self, function: Callable[..., Any], batch: Arguments) -> None:
        self.batch: Arguments = batch
        self._function = function

    def run(self, part: Part) -> Any:
        args, kwargs = self.batch.select(part.samples)
        return self._function(*args, **kwargs)

    def join(self, outputs: Sequence[Any], parts: Sequence[Part]) -> Any:
        try:
            return _join(outputs, [len(part.samples or ()) for part in parts])
        except Exception as error:  # the results' own classes take part, and may raise anything
            raise TrainingStopped(
                "The batch ran in parts, but it isn't clear how to join the "
                f'{type(outputs[0]).__name__} that each returned: {error}. Return tensors with one '
                'row a sample, or a list with one item a sample.'
            ) from error


def _join(results: Sequence[Any], sizes: list[int]) -> Any:
    """What the whole batch would have given. Raises if that is in doubt."""
    first = results[0]
    if any(type(one) is not type(first) for one in results):
        raise ValueError('the parts gave different types')
    if isinstance(first, _LABELS) and all(one == first for one in results):
        return first
    if _has_rows(results, sizes):
        _check_distinct(results)
        if isinstance(first, Tensor):
            return torch.cat(list(results))
        return (np.ma.concatenate if np.ma.isMaskedArray(first) else np.concatenate)(results)
    if isinstance(first, (list, tuple)):
        return with_items(first, _join_items(results, sizes))
    if isinstance(first, Mapping) or _is_record(first):
        return _join_object(results, sizes)
    raise ValueError(f'a value of type {type(first).__name__} has no row for each sample')


def _join_items(results: Sequence[Any], sizes: list[int]) -> list[Any]:
    """A list or tuple has either one item a sample, or fields that each cover the batch."""
    first = results[0]
    if list(map(len, results)) == sizes and not hasattr(first, '_fields'):
        columns = list(zip(*results)) if len(set(sizes)) == 1 else []
        with_rows = [set(_row_checks(column, sizes)) == {True} for column in columns]
        are_alike = len({(type(item), getattr(item, 'ndim', None)) for item in first}) == 1
        # One sample's item can have as many rows as the part has samples by chance.
        may_be_fields = any(with_rows) and (all(with_rows) or not are_alike)
        if isinstance(first, list) and not may_be_fields:
            _check_distinct(results)
            return [item for one in results for item in one]
        if isinstance(first, list) or not any(with_rows):
            raise ValueError('its items may be samples or fields')
    return list(_join_fields([dict(enumerate(one)) for one in results], sizes).values())


def _join_object(results: Sequence[Any], sizes: list[int]) -> Any:
    """Join both items and attributes. Hugging Face's outputs have their fields as both."""
    first = results[0]
    items = _join_fields(results, sizes) if isinstance(first, Mapping) else {}
    attributes = [_attributes(one) for one in results]
    if isinstance(first, dict) or _is_record(first):
        joined = copy.copy(first)  # constructors differ, and `__post_init__` must not run twice
        for key, item in items.items():
            joined[key] = item
        done = {name for name, one in attributes[0].items() if name in items and first[name] is one}
        for name in done:
            object.__setattr__(joined, name, items[name])
    else:
        # Only its constructor knows where such a mapping keeps its items.
        joined = type(first)(items)
        if joined.keys() != items.keys() or any(joined[key] is not items[key] for key in items):
            raise ValueError(f"a {type(first).__name__} can't be built from its items")
        done = set.intersection(*map(_set_by_constructor, results))
    rest = [{name: one[name] for name in one if name not in done} for one in attributes]
    for name, value in _join_fields(rest, sizes).items():
        object.__setattr__(joined, name, value)  # a dataclass may be frozen
    return joined


def _join_fields(results: Sequence[Mapping[Any, Any]], sizes: list[int]) -> dict[Any, Any]:
    if any(one.keys() != results[0].keys() for one in results):
        raise ValueError('the parts gave different keys or lengths')
    return {key: _join([one[key] for one in results], sizes) for key in results[0]}


def _check_distinct(results: Sequence[Any]) -> None:
    if len(set(map(id, results))) < len(results):
        raise ValueError('several parts gave the same object, such as a constant or a buffer')


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace)


def _attributes(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()  # maybe slots
    return {**{f.name: getattr(value, f.name) for f in fields}, **getattr(value, '__dict__', {})}


def _set_by_constructor(mapping: Any) -> set[str]:
    """The attributes that come out the same if the mapping is built again from its items."""
    rebuilt = _attributes(type(mapping)(dict(mapping)))
    # Inside a list, an object equals itself without a comparison of its elements.
    return {
        name
        for name, value in _attributes(mapping).items()
        if name in rebuilt and not isinstance(value, (Tensor, np.ndarray))
        if [rebuilt[name]] == [value]
    }


def _row_checks(results: Sequence[Any], sizes: list[int]) -> Iterator[bool]:
    """For each array at any depth, whether it has one row a sample in every part."""
    if isinstance(results[0], (Tensor, np.ndarray)):
        yield _has_rows(results, sizes)
    inside = [_children(one) for one in results]
    for key in inside[0]:
        yield from _row_checks([one.get(key) for one in inside], sizes)


def _children(value: Any) -> Mapping[Any, Any]:
    """Other objects, such as a sample's boxes, are never joined, so their rows say nothing."""
    if isinstance(value, (list, tuple, Mapping)):
        return children_of(value) or {}
    return _attributes(value) if _is_record(value) else {}


def _has_rows(results: Sequence[Any], sizes: list[int]) -> bool:
    arrays = all(isinstance(one, (Tensor, np.ndarray)) for one in results)
    return arrays and [one.shape[:1] for one in results] == [(size,) for size in sizes]
