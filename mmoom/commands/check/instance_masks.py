"""Check a record's polygons and run lengths. Drawing them all would take longer than decoding."""

from __future__ import annotations

import copy
import math
from typing import Any, Callable, Sequence

from mmoom.commands.check.findings import Entry, Findings


def note_instance_masks(
    record: dict[str, Any],
    size: Sequence[int],
    loader: Callable[[dict[str, Any]], Any],
    file: str,
    findings: Findings,
) -> int:
    """Returns how many instances the loader ignores for their masks."""
    instances = record['instances']
    # These could crash the process in pycocotools, so the loader doesn't get them.
    if flaw := next(filter(None, (_flaw_of(one, size) for one in instances)), ''):
        findings.add('instance-mask', Entry(file, flaw))
        return 0
    keeps_polygons = not getattr(loader, 'poly2mask', True)
    if not (doubt := next(filter(None, (_doubt_of(one, keeps_polygons) for one in instances)), '')):
        return 0
    # Loaders differ in what they take, so this one decides.
    trial = {**record, 'ori_shape': size, 'instances': copy.deepcopy(instances)}
    try:
        loader(trial)
    except OSError:  # it reads a semantic mask too, which has its own check
        return 0
    except Exception as error:
        findings.add('instance-mask', Entry(file, f'{doubt} ({type(error).__name__}: {error})'))
        return 0
    if dropped := _count_ignored(trial['instances']) - _count_ignored(instances):
        findings.add('dropped-mask', Entry(file, f'{dropped:,} ignored: {doubt}'))
    return dropped


def _flaw_of(instance: dict[str, Any], size: Sequence[int]) -> str:
    mask, (height, width) = instance.get('mask'), size
    if isinstance(mask, dict) and (own := mask.get('size')) is not None:
        if list(own) != [height, width]:
            return f"a run-length mask has the size {list(own)}, and its image's is {list(size)}"
        if isinstance(runs := mask.get('counts'), list) and sum(runs) > height * width:
            return f'a run-length mask has {sum(runs):,} pixels, and its image {height * width:,}'
    if not isinstance(mask, list) or not (polygons := list(filter(is_polygon, mask))):
        return ''
    values = polygons[0] if len(polygons) == 1 else [one for part in polygons for one in part]
    try:
        is_finite = math.isfinite(sum(values))
    except TypeError:
        is_finite = False
    if not is_finite:
        return 'a polygon has a value that is not a finite number'
    if len(box := instance.get('bbox', ())) != 4 or instance.get('ignore_flag'):
        return ''
    xs, ys = values[::2], values[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if 0 < max(right, bottom) <= 1 and min(box[2] - box[0], box[3] - box[1]) > 2:
        return 'a polygon has values of 0 to 1, and not pixels'
    if max(box[0] - right, box[1] - bottom, left - box[2], top - box[3]) > 1:
        around = ', '.join(f'{end:g}' for end in (left, top, right, bottom))
        return f'a polygon in ({around}) is outside its box ({", ".join(f"{e:g}" for e in box)})'
    return ''


def _doubt_of(instance: dict[str, Any], keeps_polygons: bool) -> str:
    mask = instance.get('mask')
    if mask is None:
        return 'an instance has no segmentation, and the pipeline loads masks'
    if isinstance(mask, dict):
        if keeps_polygons:
            return 'a mask has run lengths, and poly2mask=False takes only polygons'
        return '' if {'counts', 'size'} <= set(mask) else 'a mask lacks its counts or its size'
    if not isinstance(mask, list) or (mask and all(map(is_polygon, mask))):
        return ''
    if all(isinstance(part, list) for part in mask):
        return 'a polygon is not a flat list of x and y for three points or more'
    return 'a segmentation is one flat list, and not a list of polygons'


def is_polygon(part: Any) -> bool:
    return isinstance(part, list) and len(part) >= 6 and len(part) % 2 == 0


def _count_ignored(instances: Sequence[dict[str, Any]]) -> int:
    return sum(bool(one.get('ignore_flag')) for one in instances)
