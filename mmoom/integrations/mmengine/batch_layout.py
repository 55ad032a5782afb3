"""Find the samples in a batch, and take some of them."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from mmoom.batch.slicing import UnknownLayout, owners_in, take
from mmoom.utils.trees import map_children

# `yolov5_collate` replaces data samples with a table: one row per instance, image index first.
TABLE = 'bboxes_labels'


def table_of(data: Any) -> Tensor | None:
    samples = data.get('data_samples') if isinstance(data, dict) else None
    return samples.get(TABLE) if isinstance(samples, dict) else None


def count_samples(data: Any) -> int:
    """Raises UnknownLayout rather than guess: a wrong split would train on mismatched targets."""
    if isinstance(data, (list, tuple)) and data and isinstance(data[0], (Tensor, list, tuple)):
        return len(data[0])
    if not isinstance(data, Mapping):
        raise UnknownLayout
    if isinstance(data.get('data_samples'), (list, tuple)):
        return len(data['data_samples'])
    samples = data.get('data_samples')
    if isinstance(samples, dict) and table_of(data) is None and owners_in(samples) is None:
        raise UnknownLayout  # such as the branches of a semi-supervised batch
    inputs = data.get('inputs', next(iter(data.values()), None))
    if isinstance(inputs, (list, tuple)) or (isinstance(inputs, Tensor) and inputs.dim()):
        return len(inputs)
    raise UnknownLayout


def select(data: Any, rows: Sequence[int]) -> Any:
    size = count_samples(data)
    table = table_of(data)
    if isinstance(data, (list, tuple)):
        return map_children(lambda field: take(field, rows, size), data)
    if table is None:
        return take(data, rows, size)

    owners = table[:, 0].long()
    instances = [(owners == row).nonzero()[:, 0] for row in rows]
    one_each = owners.tolist() == list(range(size))

    def take_targets(field: Any) -> Any:
        if not isinstance(field, Tensor) or len(field) != len(table):
            return take(field, rows, size)
        if field is not table and len(table) == size and not one_each:
            raise UnknownLayout  # there may be one mask per instance, or one per image
        return field[torch.cat(instances).to(field.device)]

    targets = map_children(take_targets, data['data_samples'])
    renumbered = [torch.full_like(found, index) for index, found in enumerate(instances)]
    targets[TABLE][:, 0] = torch.cat(renumbered)
    others = {key: take(data[key], rows, size) for key in data if key != 'data_samples'}
    return {**others, 'data_samples': targets}
