"""What is wrong with an OpenMMLab sample."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmoom.batch.samples import Flaw, Sample, largest_value, value_flaws
from mmoom.data.boxes import box_flaws, in_words
from mmoom.integrations.mmengine.targets import Targets
from mmoom.utils.text import listed

_IGNORED_LABEL = 255
_MAX_BOXES = 100


def describe(index: int, images: Sequence[Tensor], targets: Targets, mixed: bool) -> Sample:
    paths = [str(meta['img_path']) for meta in targets.metainfo if meta.get('img_path')]
    sample = Sample(
        file=listed(paths) or f'sample {index + 1} of the batch',
        is_named=bool(paths),
        size=tuple(images[0].shape[-2:]) if images else (),
        instances=targets.count,
        mixed=mixed,
        largest=largest_value(images),
        original_size=_original_size(targets.metainfo),
    )
    sample.flaws += [flaw for image in images for flaw in value_flaws(image, 'pixel values')]
    sample.flaws += [flaw for element in targets.elements for flaw in _target_flaws(element)]
    if targets.boxes is not None:
        _check_boxes(sample, targets.boxes.detach().cpu().float(), targets.metainfo)
    return sample


def _original_size(metainfo: list[dict[str, Any]]) -> tuple[int, ...]:
    shape = metainfo[0].get('ori_shape') if len(metainfo) == 1 else None
    is_plain = isinstance(shape, (tuple, list)) and all(type(side) is int for side in shape)
    return tuple(shape[:2]) if is_plain and shape else ()


def _target_flaws(element: BaseDataElement) -> Iterator[str]:
    for name, value in element.items():
        if isinstance(value, BaseDataElement):
            yield from _target_flaws(value)
        elif isinstance(value, Tensor) and name != 'bboxes':
            yield from value_flaws(value, f'values in {name}')
    if 'gt_sem_seg' in element:
        masks = [mask for mask in element.gt_sem_seg.values() if isinstance(mask, Tensor)]
        if any((mask == _IGNORED_LABEL).all() for mask in masks):
            yield 'a mask with no labelled pixel'


def _check_boxes(sample: Sample, boxes: Tensor, metainfo: list[dict[str, Any]]) -> None:
    if boxes.dim() != 2:
        return
    is_bad = torch.zeros(len(boxes), dtype=torch.int32)
    for kind, rows in box_flaws(boxes.numpy()).items():
        sample.flaws.append(Flaw.of(kind, in_words(kind, len(rows))))
        is_bad[rows] = 1
    if sample.flaws and boxes.shape[1] == 4 and len(metainfo) == 1 and not sample.mixed:
        bad_first = torch.argsort(is_bad, descending=True)[:_MAX_BOXES]
        sample.boxes = _in_file_pixels(boxes[bad_first], metainfo[0]).tolist()
        sample.bad_boxes = is_bad[bad_first].nonzero()[:, 0].tolist()


def _in_file_pixels(boxes: Tensor, metainfo: dict[str, Any]) -> Tensor:
    """Undo the flip and the resize. A crop can't be undone, since samples don't record it."""
    direction = metainfo.get('flip_direction') if metainfo.get('flip') else None
    height, width = metainfo.get('img_shape', (0, 0))[:2]
    if direction in ('horizontal', 'diagonal'):
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    if direction in ('vertical', 'diagonal'):
        boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    scale = torch.as_tensor(metainfo.get('scale_factor', 1.0), dtype=boxes.dtype).flatten()
    return boxes / scale.repeat(4)[:4]
