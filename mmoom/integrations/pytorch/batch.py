"""A batch given as a function's arguments."""

from __future__ import annotations

import functools
import os
from typing import Any, Iterator, Sequence

from torch import Tensor

from mmoom.batch.base import Batch
from mmoom.batch.records import named_fields, values_in
from mmoom.batch.samples import Contents, Sample, largest_value, value_flaws
from mmoom.batch.slicing import (
    UNCLEAR,
    UnknownLayout,
    has_row_for_each,
    is_clear,
    may_be_an_instance_table,
    owners_in,
    take,
)
from mmoom.utils.text import listed
from mmoom.utils.trees import map_children

# A list of so few tensors is more often a pair or a triplet of views than a list of samples.
_MOST_VIEWS = 3


class Arguments(Batch):
    """It can be split if each argument has one row or item per sample, or is a plain value.

    has_known_shapes: the part of `is_understood` that needs no values, which may be on a device.
    """

    how_to_tell = (
        'Pass one list with an item for each sample, such as a list of dicts, and collate it '
        'inside compute_loss.'
    )

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], may_split: bool = True) -> None:
        self.data = (args if isinstance(args, list) else list(args), kwargs)
        self._count, self.has_known_shapes = 1, False
        if may_split:
            try:
                self._count = _count([*args, kwargs])
                self.select([])
                self.has_known_shapes = True
            except UNCLEAR:
                self._count = 1

    @functools.cached_property
    def is_understood(self) -> bool:  # type: ignore[override]
        # A table of instances can by chance have one row per image.
        tables = filter(may_be_an_instance_table, _with_shapes(self.data)[1:])
        if not self.has_known_shapes or any(len(table) == self._count for table in tables):
            return False
        return is_clear(lambda: self.select([0]))

    @functools.cached_property
    def size(self) -> int:  # type: ignore[override]
        return self._count if self.is_understood else 1

    def select(self, rows: Sequence[int] | None) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.data
        if rows is None:
            return args, kwargs

        def part_of(argument: Any) -> Any:
            if _holds_fields(argument):
                return map_children(lambda field: take(field, rows, self._count), argument)
            return take(argument, rows, self._count)

        if owners_in(kwargs) is not None:  # a batch's fields, passed as `**batch`
            return [part_of(arg) for arg in args], part_of(kwargs)
        return [part_of(arg) for arg in args], map_children(part_of, kwargs)

    def only(self, rows: Sequence[int]) -> Arguments:
        return Arguments(*self.select(rows))

    def holding(self, data: Any) -> Arguments:
        return Arguments(*data)

    def contents(self) -> Contents:
        return Contents(self._count)

    def loads(self) -> list[tuple[int, int]]:
        """Assumes that the largest tensor is the image, and rows of the others are instances."""
        loads = []
        for piece in self._each_sample():
            tensors = sorted(_with_shapes(piece), key=Tensor.numel)
            rows = max((len(target) for target in tensors[:-1] if target.dim()), default=0)
            loads.append((tensors[-1].numel() if tensors else 0, rows))
        return loads

    def samples(self) -> list[Sample]:
        samples = []
        for index, piece in enumerate(self._each_sample()):
            names = [os.fspath(leaf) for leaf in values_in(piece) if _looks_like_a_path(leaf)]
            tensors = _with_shapes(piece)
            images = sorted(tensors, key=Tensor.numel, reverse=True)[:1]
            unnamed = f'sample {index + 1} of the batch' if self.is_understood else 'the batch'
            samples.append(
                Sample(
                    file=listed(names) or unnamed,
                    is_named=bool(names),
                    size=tuple(images[0].shape[-2:]) if images else (),
                    largest=largest_value(images),
                    flaws=[flaw for tensor in tensors for flaw in value_flaws(tensor, 'values')],
                )
            )
        return samples

    def _each_sample(self) -> list[Any]:
        return [self.select([row]) for row in range(self.size)] if self.size > 1 else [self.data]


def _with_shapes(tree: Any) -> list[Tensor]:
    return [leaf for leaf in values_in(tree) if isinstance(leaf, Tensor) and not leaf.is_nested]


def _holds_fields(argument: Any) -> bool:
    """Is it a loader's `[images, labels]`, and not a list with one item per sample?"""
    if not isinstance(argument, (list, tuple)) or not argument or hasattr(argument, '_fields'):
        return False
    # As in `(tokens, labels)`. A list of samples has only one type of item.
    if isinstance(argument[0], (list, tuple)) or named_fields(argument[0]) is not None:
        return any(isinstance(item, Tensor) for item in argument)
    if not isinstance(argument[0], Tensor) or not argument[0].dim():
        return False
    kinds = {(item.dim(), item.dtype) if isinstance(item, Tensor) else None for item in argument}
    return len(kinds) > 1


def _count(arguments: Sequence[Any]) -> int:
    """The first field that is clear about it decides. `take` then checks the others."""
    unclear = []
    for field in _fields(arguments):
        if isinstance(field, Tensor) and field.is_nested:
            break
        if not isinstance(field, (list, tuple)) and not getattr(field, 'ndim', 0):
            continue  # a plain value
        if _may_be_views(field):
            unclear.append(field)
        elif not any(len(one) == len(one[0]) <= _MOST_VIEWS for one in unclear):
            return len(field)
    raise UnknownLayout


def _fields(values: Sequence[Any], depth: int = 8) -> Iterator[Any]:
    """The values that may have a row or an item for each sample."""
    for value in values if depth else ():
        fields = named_fields(value)
        if fields is None:
            yield from _fields(value, depth - 1) if _holds_fields(value) else [value]
            continue
        inner = list(fields.values())
        if (owners := owners_in(fields)) is not None:  # those that may be instances come last
            inner.sort(key=lambda one: has_row_for_each(one, owners))
        yield from _fields(inner, depth - 1)


def _may_be_views(field: Any) -> bool:
    """Its items may be samples of equal length, or several views of the whole batch."""
    if not isinstance(field, (list, tuple)) or not field:
        return False
    if not all(isinstance(item, Tensor) and item.dim() and not item.is_nested for item in field):
        return False
    are_images = all(item.dim() == 3 and len(item) <= 4 for item in field)
    return not are_images and len({len(item) for item in field}) == 1


def _looks_like_a_path(value: Any) -> bool:
    is_text = isinstance(value, str)
    return isinstance(value, os.PathLike) or (is_text and 1 < len(os.path.splitext(value)[1]) < 7)
