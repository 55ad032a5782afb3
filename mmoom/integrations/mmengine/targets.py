"""Each sample's labels, boxes and mask as NumPy views. Every step reads them, so this is lean."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmoom.batch.samples import HostTargets
from mmoom.integrations.mmengine.batch_layout import table_of
from mmoom.utils.trees import leaves

_READABLE = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32, torch.float64)


def host_targets(data: Any) -> list[HostTargets]:
    """`data` is a batch, or one sample from a pipeline."""
    if not isinstance(data, dict):
        return []
    inputs = data.get('inputs')
    if (table := _on_host(table_of(data))) is not None and inputs is not None:
        rows = [table[table[:, 0] == index] for index in range(len(inputs))]
        return [
            HostTargets(own[:, 1].astype(np.int64), own[:, 2:], None, image.shape[-2:])
            for own, image in zip(rows, inputs)
        ]
    elements = list(leaves(data.get('data_samples')))
    images = list(leaves(inputs))
    images = images if len(images) == len(elements) else images[:1] * len(elements)
    sizes = [getattr(image, 'shape', ())[-2:] for image in images] or [()] * len(elements)
    return [_targets_of(element, size) for element, size in zip(elements, sizes)]


def _targets_of(element: Any, size: Any) -> HostTargets:
    instances = getattr(element, 'gt_instances', None)
    labels, boxes = getattr(instances, 'labels', None), getattr(instances, 'bboxes', None)
    if labels is None:
        labels = getattr(element, 'gt_label', None)
        labels = getattr(labels, 'label', labels)  # older toolboxes keep it in a LabelData
    mask = None
    if (pixels := getattr(element, 'gt_sem_seg', None)) is not None:
        mask = _class_numbers(getattr(pixels, 'sem_seg', getattr(pixels, 'data', None)))
    boxes = _on_host(getattr(boxes, 'tensor', boxes))
    boxes = boxes if boxes is not None and boxes.ndim == 2 else None
    return HostTargets(_class_numbers(labels), boxes, mask, size)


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
