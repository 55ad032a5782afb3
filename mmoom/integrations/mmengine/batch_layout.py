"""Find the samples in a batch, and take some of them."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor

from mmoom.batch.slicing import UnknownLayout, owners_in, take
from mmoom.utils.trees import map_children


def count_samples(data: Any) -> int:
    """Raises UnknownLayout rather than guess: a wrong split would train on mismatched targets."""
    if isinstance(data, (list, tuple)) and data and isinstance(data[0], (Tensor, list, tuple)):
        return len(data[0])
    if not isinstance(data, Mapping):
        raise UnknownLayout
    if isinstance(data.get('data_samples'), (list, tuple)):
        return len(data['data_samples'])
    samples = data.get('data_samples')
    if isinstance(samples, dict) and owners_in(samples) is None:
        raise UnknownLayout  # such as the branches of a semi-supervised batch
    inputs = data.get('inputs', next(iter(data.values()), None))
    if isinstance(inputs, (list, tuple)) or (isinstance(inputs, Tensor) and inputs.dim()):
        return len(inputs)
    raise UnknownLayout


def select(data: Any, rows: Sequence[int]) -> Any:
    size = count_samples(data)
    if isinstance(data, (list, tuple)):
        return map_children(lambda field: take(field, rows, size), data)
    return take(data, rows, size)
