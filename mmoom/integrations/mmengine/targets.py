"""Read the targets of an OpenMMLab batch, or of one sample from a pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from mmoom.batch.samples import HostTargets
from mmoom.batch.slicing import TABLE
from mmoom.utils.trees import leaves

_READABLE = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32, torch.float64)


@dataclass
class Targets:
    """The targets of one sample, or of a whole batch that can't be split, on any device."""

    elements: Sequence[Any]
    metainfo: list[dict[str, Any]]
    boxes: Tensor | None
    count: int


def targets_of(data: Any) -> Targets:
    elements = [leaf for leaf in leaves(data) if hasattr(leaf, 'metainfo')]
    instances = [element.gt_instances for element in elements if 'gt_instances' in element]
    boxes = _boxes_of(instances[0]) if len(instances) == 1 else None
    count = sum(map(len, instances))
    if (table := _table_of(data)) is not None:
        boxes, count = table[:, 2:], len(table)
    boxes = boxes if isinstance(boxes, Tensor) else None
    return Targets(elements, [element.metainfo for element in elements], boxes, count)


def host_targets(data: Any) -> list[HostTargets]:
    """Each sample's labels, boxes and mask as NumPy views. Every step asks for them."""
    if not isinstance(data, dict):
        return []
    inputs = data.get('inputs')
    if (table := _on_host(_table_of(data))) is not None and inputs is not None:
        rows = [table[table[:, 0] == index] for index in range(len(inputs))]
        return [
            HostTargets(own[:, 1].astype(np.int64), own[:, 2:], None, image.shape[-2:])
            for own, image in zip(rows, inputs)
        ]
    elements = list(leaves(data.get('data_samples')))
    images = list(leaves(inputs))
    images = images if len(images) == len(elements) else images[:1] * len(elements)
    sizes = [getattr(image, 'shape', ())[-2:] for image in images] or [()] * len(elements)
    return [_host_targets_of(element, size) for element, size in zip(elements, sizes)]


def _host_targets_of(element: Any, size: Any) -> HostTargets:
    instances = getattr(element, 'gt_instances', None)
    labels = getattr(instances, 'labels', None)
    if labels is None:
        labels = getattr(element, 'gt_label', None)
        labels = getattr(labels, 'label', labels)  # older toolboxes keep it in a LabelData
    mask = None
    if (pixels := getattr(element, 'gt_sem_seg', None)) is not None:
        mask = _class_numbers(getattr(pixels, 'sem_seg', getattr(pixels, 'data', None)))
    boxes = _on_host(_boxes_of(instances))
    boxes = boxes if boxes is not None and boxes.ndim == 2 else None
    return HostTargets(_class_numbers(labels), boxes, mask, size)


def _table_of(data: Any) -> Tensor | None:
    """`yolov5_collate` replaces the data samples with it."""
    samples = data.get('data_samples') if isinstance(data, dict) else None
    return samples.get(TABLE) if isinstance(samples, dict) else None


def _boxes_of(instances: Any) -> Any:
    boxes = getattr(instances, 'bboxes', None)
    return getattr(boxes, 'tensor', boxes)


def _class_numbers(value: Any) -> np.ndarray | None:
    array = _on_host(value)
    return array if array is not None and array.dtype.kind in 'iu' else None


def _on_host(value: Any) -> np.ndarray | None:
    if isinstance(value, np.ndarray):
        return value
    # Reading a tensor that is on a device would wait for it.
    if type(value) is not Tensor or not value.is_cpu or value.is_sparse or value.requires_grad:
        return None
    return value.numpy() if value.dtype in _READABLE else None
