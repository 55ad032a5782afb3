"""Take some samples out of a batch's field."""

from __future__ import annotations

import copy
import os
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mmoom.batch.records import named_fields, with_fields
from mmoom.memory.allocation_errors import with_second_try
from mmoom.utils.tensors import is_strided
from mmoom.utils.trees import map_children

_SHARED = (type(None), bool, int, float, str, os.PathLike)
# Some batches have a row for each instance, and a field that says which sample each row is of.
# In mmyolo's it is a table, with the sample, the class and the box in a row.
TABLE = 'bboxes_labels'
_OWNERS = {'batch_idx': 1, 'batch_index': 1, TABLE: 2}  # with their dimensions
_PER_INSTANCE = ('cls', 'labels', 'bboxes', 'boxes', 'keypoints', 'segments')


class UnknownLayout(Exception):
    """It isn't clear which values belong to which sample."""


UNCLEAR = (UnknownLayout, IndexError, TypeError)  # the last from a read-only dict


def is_clear(take_some: Callable[[], Any]) -> bool:
    try:
        with_second_try(take_some)
    except UNCLEAR:
        return False
    return True


def take(field: Any, rows: Sequence[int], size: int) -> Any:
    """`field` has a row or an item for each of `size` samples, or holds such fields.

    With no rows it checks only the shapes, so it doesn't wait for a device.
    """
    if isinstance(field, (Tensor, np.ndarray)):
        return _take_rows(field, rows, size)
    if (fields := named_fields(field)) is not None:
        return _take_fields(field, fields, rows, size)
    if isinstance(field, (list, tuple)) and len(field) == size:
        if all(_may_be_a_batch(item, size) for item in field):
            raise UnknownLayout  # as many views of each sample as there are samples
        # A sample that is taken twice may be changed in place twice.
        items = [
            copy.deepcopy(field[row]) if row in rows[:i] else field[row]
            for i, row in enumerate(rows)
        ]
        return type(field)(items)
    if isinstance(field, (list, tuple)) and any(isinstance(item, _SHARED) for item in field):
        return field  # such as a shape
    if isinstance(field, (list, tuple)):
        return map_children(lambda item: take(item, rows, size), field)
    if isinstance(field, _SHARED):
        return field
    raise UnknownLayout


def owners_in(fields: Mapping[Any, Any]) -> Tensor | None:
    """The field that gives each instance's sample, as `batch_idx` does in Ultralytics."""
    for name, ndim in _OWNERS.items():
        if name in fields and isinstance(fields[name], Tensor) and fields[name].dim() == ndim:
            return fields[name]
    return None


def has_row_for_each(field: Any, owners: Tensor) -> bool:
    return isinstance(field, Tensor) and field.shape[:1] == owners.shape[:1]


def may_be_an_instance_table(field: Any) -> bool:
    """YOLOv5's targets have the sample, the class and the box in a row."""
    is_matrix = isinstance(field, Tensor) and field.dim() == 2 and is_strided(field)
    return is_matrix and field.shape[1] == 6 and field.is_floating_point()


def _take_rows(field: Any, rows: Sequence[int], size: int) -> Any:
    if field.ndim == 0:
        return field
    if isinstance(field, Tensor) and not is_strided(field):
        raise UnknownLayout
    if len(field) != size and not may_be_an_instance_table(field):
        raise UnknownLayout
    if not rows:
        return field
    if len(field) != size:
        if not _are_indices(field[:, 1], float('inf')):
            raise UnknownLayout
        return _instances_of(field, rows, size)[1]
    in_order = list(rows) == list(range(rows[0], rows[-1] + 1))
    return field[rows[0] : rows[-1] + 1] if in_order else field[list(rows)]


def _take_fields(record: Any, fields: Mapping[Any, Any], rows: Sequence[int], size: int) -> Any:
    if not isinstance(record, (Mapping, tuple)):
        for value in fields.values():
            # A count would be wrong in a part, and a nested object may lead back to this one.
            is_count = type(value) is int and value == size
            if is_count or not (isinstance(value, Mapping) or named_fields(value) is None):
                raise UnknownLayout
    taken = _take_instances(fields, rows, size)
    taken.update({name: take(fields[name], rows, size) for name in fields if name not in taken})
    try:
        return with_fields(record, {name: taken[name] for name in fields})
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        raise UnknownLayout from error


def _take_instances(fields: Mapping[Any, Any], rows: Sequence[int], size: int) -> dict[Any, Any]:
    """The parts of those fields that have a row for each instance."""
    if (owners := owners_in(fields)) is None:
        return {}
    found = {name: field for name, field in fields.items() if has_row_for_each(field, owners)}
    if not rows:
        return found
    if len(owners) == size:  # by chance, so the length doesn't tell instances from samples
        if not _are_indices(_first_column(owners), size):
            return {}  # they are places in the dataset
        found = {name: field for name, field in found.items() if field.dim() < 4}  # not images
        are_known = all(name in (*_OWNERS, *_PER_INSTANCE) for name in found)
        if not are_known and _first_column(owners).tolist() != list(range(size)):
            raise UnknownLayout  # there may be one mask per instance, or one per image
    instances, renumbered = _instances_of(owners, rows, size)
    return {
        name: renumbered if field is owners else field[instances.to(field.device)]
        for name, field in found.items()
    }


def _instances_of(owners: Tensor, rows: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """The instances of these samples, and their rows of `owners` with the samples renumbered."""
    samples = _first_column(owners)
    if not _are_indices(samples, size) or bool((samples[1:] < samples[:-1]).any()):
        raise UnknownLayout
    found = [(samples == row).nonzero()[:, 0] for row in rows]
    instances = torch.cat(found)
    taken = owners[instances]
    _first_column(taken).copy_(torch.cat([torch.full_like(one, i) for i, one in enumerate(found)]))
    return instances, taken


def _first_column(values: Tensor) -> Tensor:
    return values if values.dim() == 1 else values[:, 0]


def _are_indices(values: Tensor, size: float) -> bool:
    return bool(((values >= 0) & (values < size) & (values % 1 == 0)).all())


def _may_be_a_batch(item: Any, size: int) -> bool:
    if isinstance(item, Tensor):
        return item.dim() >= 4 and len(item) == size
    return isinstance(item, (list, tuple)) and len(item) == size and isinstance(item[0], Tensor)
