"""Join what the parts of a split batch have logged or returned."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from mmoom.batch.base import Part


def joined(outputs: Sequence[tuple[Part, Any]], name: str = '') -> Any:
    """Rows are put back in the batch's order. Losses are weighted, and other numbers averaged."""
    values, last = [value for _, value in outputs], outputs[-1][1]
    if len(outputs) == 1:
        return last
    if all(isinstance(value, Mapping) and value.keys() == last.keys() for value in values):
        return {key: joined([(part, one[key]) for part, one in outputs], str(key)) for key in last}
    if all(isinstance(one, float) or (isinstance(one, Tensor) and not one.dim()) for one in values):
        if 'loss' in name:
            return sum(value * part.weight for part, value in outputs)
        return mean_of(outputs) if torch.as_tensor(last).is_floating_point() else last
    if not all(_has_a_row_for_each(part, value, last) for part, value in outputs):
        return last
    samples = [sample for part, _ in outputs for sample in part.samples or ()]
    order = sorted(range(len(samples)), key=samples.__getitem__)
    if isinstance(last, Tensor):
        return torch.cat(values)[order]
    items = [item for value in values for item in value]
    return [items[index] for index in order]


def _has_a_row_for_each(part: Part, value: Any, last: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(last, Tensor):
        is_alike = bool(value.dim()) and value.shape[1:] == last.shape[1:]
    else:
        is_alike = isinstance(value, list) and isinstance(last, list)
    return is_alike and len(value) == len(part.samples or ())


def mean_of(values: Sequence[tuple[Part, Any]]) -> Any:
    total = sum(part.share for part, _ in values)
    return sum(value * (part.share / total) for part, value in values)
