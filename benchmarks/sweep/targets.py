"""Give the tests' drawn rectangles the targets that each toolbox needs."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.structures import InstanceData, PixelData


def _masks(packed: dict[str, Any]) -> torch.Tensor:
    boxes = packed['data_samples'].gt_instances.bboxes
    masks = torch.zeros(len(boxes), *packed['inputs'].shape[1:], dtype=torch.uint8)
    for mask, box in zip(masks, getattr(boxes, 'tensor', boxes).int().tolist()):
        mask[box[1] : box[3], box[0] : box[2]] = 1
    return masks


def with_masks(packed: dict[str, Any]) -> dict[str, Any]:
    from mmdet.structures.mask import BitmapMasks

    masks, sample = _masks(packed), packed['data_samples']
    sample.gt_instances.masks = BitmapMasks(masks.numpy(), *masks.shape[1:])
    return packed


def with_ignored(packed: dict[str, Any]) -> dict[str, Any]:
    sample = packed['data_samples']
    sample.ignored_instances = InstanceData(bboxes=sample.gt_instances.bboxes[:0])
    return packed


def as_segmentation(packed: dict[str, Any]) -> dict[str, Any]:
    from mmseg.structures import SegDataSample

    labels = packed['data_samples'].gt_instances.labels
    sample = SegDataSample(metainfo=packed['data_samples'].metainfo)
    sample.gt_sem_seg = PixelData(data=(_masks(packed) * (labels[:, None, None] + 1)).amax(0, True))
    return dict(packed, data_samples=sample)


def as_classification(packed: dict[str, Any]) -> dict[str, Any]:
    from mmpretrain.structures import DataSample

    sample = DataSample(metainfo=packed['data_samples'].metainfo)
    sample.set_gt_label(packed['data_samples'].gt_instances.labels[:1])
    return dict(packed, data_samples=sample)


# Arguments for `Rectangles`.
DATASETS: dict[str, dict[str, Any]] = dict(
    mmdet=dict(toolbox='mmdet', transforms=[with_ignored]),
    mmyolo=dict(toolbox='mmyolo'),
    mmrotate=dict(toolbox='mmrotate'),
    mmseg=dict(transforms=[as_segmentation]),
    mmpretrain=dict(transforms=[as_classification]),
)
