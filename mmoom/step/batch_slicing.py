"""Take some samples out of a batch's field."""

from __future__ import annotations

import copy
from typing import Any, Sequence

import numpy as np
from torch import Tensor

from mmoom.utils.tensors import is_strided
from mmoom.utils.trees import map_children

_SHARED = (type(None), bool, int, float, str)


class UnknownLayout(Exception):
    """It isn't clear which values belong to which sample."""


def take(field: Any, rows: Sequence[int], size: int) -> Any:
    """`field` has a row or an item for each of `size` samples, or holds such fields."""
    if isinstance(field, (Tensor, np.ndarray)):
        if field.ndim == 0:
            return field
        if (isinstance(field, Tensor) and not is_strided(field)) or len(field) != size:
            raise UnknownLayout
        in_order = list(rows) == list(range(rows[0], rows[-1] + 1))
        return field[rows[0] : rows[-1] + 1] if in_order else field[list(rows)]
    if isinstance(field, (list, tuple)) and len(field) == size and not hasattr(field, '_fields'):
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
    if isinstance(field, (list, tuple, dict)):
        return map_children(lambda item: take(item, rows, size), field)
    if isinstance(field, _SHARED):
        return field
    raise UnknownLayout


def _may_be_a_batch(item: Any, size: int) -> bool:
    if isinstance(item, Tensor):
        return item.dim() >= 4 and len(item) == size
    return isinstance(item, (list, tuple)) and len(item) == size and isinstance(item[0], Tensor)
