"""Join what the parts of a split batch have logged or returned."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from mmoom.batch.base import Part


class Joiner:
    """`losses` has each part's loss, in every form in which the step may log it."""

    def __init__(self, parts: Sequence[Part], losses: Sequence[Sequence[Any]]) -> None:
        self._parts, self._losses = parts, losses

    def joined(self, values: Sequence[Any]) -> Any:
        """One value of each part. Rows are put back in the batch's order."""
        last = values[-1]
        if len(values) == 1:
            return last
        if all(isinstance(value, Mapping) and value.keys() == last.keys() for value in values):
            return self.joined_by_name({key: [one[key] for one in values] for key in last})
        if all(map(_is_number, values)):
            return self.number(values)
        if not all(_has_a_row_for_each(*pair, last) for pair in zip(self._parts, values)):
            return last
        samples = [sample for part in self._parts for sample in part.samples or ()]
        order = sorted(range(len(samples)), key=samples.__getitem__)
        if isinstance(last, Tensor):
            return torch.cat(list(values))[order]
        items = [item for value in values for item in value]
        return [items[index] for index in order]

    def joined_by_name(self, columns: Mapping[Any, Sequence[Any]]) -> dict[Any, Any]:
        terms = self.terms_among(columns)
        return {
            name: self.weighted(values) if name in terms else self.joined(values)
            for name, values in columns.items()
        }

    def terms_among(self, columns: Mapping[Any, Sequence[Any]]) -> list[Any]:
        """The names of the values that add up to the loss, if there are such."""
        terms = {
            name: values
            for name, values in columns.items()
            if 'loss' in str(name).lower() and all(map(_is_number, values))
            if not self._is_the_loss(values)
        }
        return list(terms) if self._is_the_loss(list(map(sum, zip(*terms.values())))) else []

    def number(self, values: Sequence[Any], reduction: str = 'mean') -> Any:
        """The loss is weighted as in backward, and whole numbers are counts."""
        if self._is_the_loss(values):
            return self.weighted(values)
        if reduction in ('max', 'min'):
            return max(values) if reduction == 'max' else min(values)
        if reduction == 'sum' or not torch.as_tensor(values[0]).is_floating_point():
            return sum(values)
        total = sum(part.share for part in self._parts)
        return sum(value * (part.share / total) for part, value in zip(self._parts, values))

    def weighted(self, values: Sequence[Any]) -> Any:
        return sum(value * part.weight for part, value in zip(self._parts, values))

    def _is_the_loss(self, values: Sequence[Any]) -> bool:
        return len(values) == len(self._losses) and all(
            any(math.isclose(float(value), float(form), rel_tol=1e-5) for form in forms)
            for value, forms in zip(values, self._losses)
        )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (isinstance(value, Tensor) and not value.dim())


def _has_a_row_for_each(part: Part, value: Any, last: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(last, Tensor):
        is_alike = bool(value.dim()) and value.shape[1:] == last.shape[1:]
    else:
        is_alike = isinstance(value, list) and isinstance(last, list)
    return is_alike and len(value) == len(part.samples or ())
