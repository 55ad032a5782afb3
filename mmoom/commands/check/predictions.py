"""What a perfect model would predict for a sample, in the form that its toolbox's metrics take."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch

from mmoom.commands.check.instance_masks import is_polygon

# In pixels. No model is exact, and only exact keypoints score against an area of 0.
_SLIGHTLY = 0.01


def boxes(record: Mapping[str, Any], labels: Sequence[int], with_masks: bool) -> dict[str, Any]:
    """`labels` has the evaluator's label for each label of the dataset."""
    instances = [
        one
        for one in record.get('instances', ())
        if not one.get('ignore_flag') and len(one.get('bbox', ())) == 4
    ]
    own = [one['bbox_label'] for one in instances]
    predicted: dict[str, Any] = dict(
        bboxes=torch.tensor([one['bbox'] for one in instances]).float().reshape(-1, 4),
        labels=torch.tensor([labels[one] if one < len(labels) else 0 for one in own]).long(),
        scores=torch.ones(len(instances)),
    )
    if with_masks:
        predicted['masks'] = [_encoded(one, record['height'], record['width']) for one in instances]
    return dict(pred_instances=predicted)


def no_rotated_boxes() -> dict[str, Any]:
    nothing = dict(bboxes=torch.zeros(0, 5), labels=torch.zeros(0).long(), scores=torch.zeros(0))
    return dict(pred_instances=nothing)


def keypoints(record: Mapping[str, Any], sample: Mapping[str, Any]) -> dict[str, Any] | None:
    points = sample.get('gt_instances', {}).get('keypoints', record.get('keypoints'))
    if points is None or not len(points):
        return None
    points = np.array(points) + _SLIGHTLY
    return dict(pred_instances=dict(keypoints=points, keypoint_scores=np.ones(points.shape[:2])))


def pixels(sample: Mapping[str, Any]) -> dict[str, Any] | None:
    """A model's mask has the size of the image's file, whatever the pipeline does."""
    if (size := sample.get('ori_shape')) is None or len(size) != 2:
        return None
    return dict(pred_sem_seg=dict(data=torch.zeros(1, *size, dtype=torch.long)))


def class_scores(count: int) -> dict[str, Any]:
    scores = torch.zeros(count)
    scores[0] = 1
    return dict(pred_score=scores, pred_label=torch.tensor([0]))


def _encoded(instance: Mapping[str, Any], height: int, width: int) -> dict[str, Any]:
    """As run lengths. An instance without a usable mask fills its box."""
    from pycocotools import mask as coco_masks  # mmdet needs it, and so it is there

    mask = instance.get('mask')
    if isinstance(mask, dict) and {'counts', 'size'} <= set(mask):
        is_plain = isinstance(mask['counts'], list)
        return coco_masks.frPyObjects(mask, *mask['size']) if is_plain else dict(mask)
    left, top, right, bottom = instance['bbox']
    parts = mask if isinstance(mask, list) else ()
    polygons = [part for part in parts if is_polygon(part)]
    polygons = polygons or [[left, top, right, top, right, bottom, left, bottom]]
    return coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))
