"""Check keypoints against their image, the dataset's metainfo and the head."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from mmoom.commands.check.class_names import Names
from mmoom.commands.check.findings import Entry, Findings


def note_keypoints(
    record: Mapping[str, Any], size: Sequence[int], count: int | None, file: str, findings: Findings
) -> None:
    """`count` is the number of keypoints in metainfo."""
    points = record.get('keypoints')
    # Zeros stand in for the keypoints of a detector's box.
    if not isinstance(points, np.ndarray) or points.ndim != 3 or not points.any():
        return
    findings.totals['with targets'] += 1
    if count and points.shape[1] != count:
        detail = f'it has {points.shape[1]} keypoints, and metainfo has {count}'
        findings.add('keypoints', Entry(file, detail))
        return
    visible = np.asarray(record.get('keypoints_visible', ()))
    if visible.shape != points.shape[:2] or not len(labelled := points[visible > 0]):
        return
    if not np.isfinite(labelled).all():
        findings.add('keypoints', Entry(file, 'a labelled keypoint is NaN or infinite'))
    elif size and points.shape[2] == 2:
        outside = int(((labelled < -1) | (labelled > np.add(size[::-1], 1))).any(1).sum())
        if len(labelled) > 1 and labelled.min() >= 0 and 0 < labelled.max() <= 1:
            findings.add('keypoints', Entry(file, 'they have values of 0 to 1, and not pixels'))
        elif outside == len(labelled):
            findings.add('keypoints', Entry(file, 'every labelled keypoint is outside the image'))
        elif outside:
            findings.add('outside-keypoint', Entry(file, f'{outside} of {len(labelled)}'))


def why_dropped(annotation: Mapping[str, Any]) -> str:
    """Why mmpose passes over an instance that has labelled keypoints. Others are of no use."""
    if not any(annotation.get('keypoints', ())):
        return ''
    if 'bbox' not in annotation:
        return 'it has keypoints, but no bbox'
    if annotation.get('num_keypoints') == 0 and any(annotation['keypoints'][2::3]):
        return 'it has keypoints, but its num_keypoints is 0'
    return 'it has keypoints, but a box of no size' * (min(annotation['bbox'][2:]) <= 0)


def note_counts(sample: Any, findings: Findings) -> None:
    """As the loss gets them, after any transform that converts them."""
    element = sample.get('data_samples') if isinstance(sample, dict) else None
    weights = getattr(getattr(element, 'gt_instance_labels', None), 'keypoint_weights', None)
    shape: Sequence[int] = getattr(weights, 'shape', ())
    if len(shape) == 2:
        findings.seen['keypoints'].add(shape[1])
    heatmaps = getattr(getattr(element, 'gt_fields', None), 'heatmaps', None)
    for level in heatmaps if isinstance(heatmaps, (list, tuple)) else [heatmaps]:
        if level is not None and getattr(level, 'ndim', 0) == 3:
            findings.seen['heatmaps'].add(len(level))


def compare_head(model: Any, findings: Findings) -> None:
    head = (model.get('head') if isinstance(model, Mapping) else None) or {}
    head = head.get('pose_cfg', head) if isinstance(head, Mapping) else {}
    key = next((key for key in ('num_keypoints', 'num_joints', 'out_channels') if key in head), '')
    # A codec may give each keypoint several heatmaps, as UDP's does for offsets.
    noun = 'heatmaps' if key == 'out_channels' and findings.seen['heatmaps'] else 'keypoints'
    counts = findings.seen[noun]
    # A single sample with another number is a fault of that sample.
    if type(head.get(key)) is int and counts and head[key] not in counts:
        detail = f"the head's {key} is {head[key]}, and the pipeline gives {max(counts)} {noun}"
        findings.add('keypoint-count', Entry('model', detail))


def compare_order(trained: Names, other: Names, findings: Findings) -> None:
    """mmpose takes keypoints by their place, and never reads their names."""
    if sorted(trained.keypoints) == sorted(other.keypoints):
        for place, (own, learnt) in enumerate(zip(other.keypoints, trained.keypoints)):
            if own != learnt:
                detail = f'keypoint {place} is {own!r} here, and {learnt!r} in {trained.source}'
                findings.add('label-order', Entry(other.source, detail))
                return
