"""Compare the COCO file that a metric reads with the dataset that it scores."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, Hashable, Mapping, Sequence

from mmoom.commands.check.class_names import Names
from mmoom.utils.text import counted

_SPREAD, _MOST_CHOSEN = 16, 48


def names_in(coco: Any, classes: Sequence[str], source: str) -> Names:
    """mmdet's metric numbers the categories in the order of this call's answer."""
    labels = [str(coco.cats[key]['name']) for key in coco.getCatIds(list(classes))]
    ids = Counter(one.get('category_id') for one in coco.anns.values())
    used = Counter(str(coco.cats[key]['name']) for key in ids.elements() if key in coco.cats)
    return Names(source, classes, used, labels=labels, label_limit=len(labels))


def unknown_images(coco: Any, files: Mapping[Hashable, str]) -> str:
    """`files` are the dataset's images, by their ids. Each answer here is '' if all is well."""
    if not (unknown := [key for key in files if key not in coco.imgs]):
        return ''
    first = f'{files[unknown[0]]} with the id {unknown[0]!r}'
    return f'it lacks {len(unknown):,} of the {counted(len(files), "image")}, such as {first}'


def unseen_images(coco: Any, files: Mapping[Hashable, str]) -> str:
    annotated = dict.fromkeys(one['image_id'] for one in coco.anns.values() if _counts(one))
    if not (unseen := [key for key in annotated if key not in files and key in coco.imgs]):
        return ''
    return (
        f'it has objects in {counted(len(unseen), "image")} that the dataset lacks, such as '
        f'{coco.imgs[unseen[0]].get("file_name")}, and they all count as missed'
    )


def other_images(coco: Any, files: Mapping[Hashable, str]) -> str:
    for key, path in files.items():
        name = coco.imgs[key].get('file_name')
        if name and _stem(name) != _stem(path):
            return f'its image {key!r} is {name}, and that of the dataset is {path}'
    return ''


def lacking(coco: Any, key: str) -> str:
    count = sum(key not in one for one in coco.anns.values())
    return f'{count:,} of its {counted(len(coco.anns), "annotation")} lack {key!r}' * bool(count)


def keypoint_causes(coco: Any) -> list[str]:
    """What may keep mmpose's metric from matching any prediction."""
    causes = []
    if count := sum(one.get('area') == 0 for one in coco.anns.values()):
        causes.append(f'{count:,} of its {counted(len(coco.anns), "annotation")} have the area 0')
    if 1 not in coco.cats:
        causes.append('no category has the id 1, which mmpose gives to a prediction without one')
    return causes


def images_to_try(coco: Any, ids: Sequence[Hashable]) -> list[Hashable]:
    """Some of all, and one for each form of annotation, since a single odd one ends the run."""
    by_form: dict[Hashable, Hashable] = {}
    wanted = set(ids)
    for one in coco.anns.values() if coco else ():
        if one['image_id'] in wanted:
            by_form.setdefault(_form_of(one), one['image_id'])
    spread = ids[:: -(-len(ids) // _SPREAD) or 1]
    return list(dict.fromkeys([*spread, *by_form.values()]))[:_MOST_CHOSEN]


def _form_of(annotation: Mapping[str, Any]) -> tuple[Any, ...]:
    """Its fields with their types, and the lengths that pycocotools depends on."""
    mask = annotation.get('segmentation')
    first = mask[0] if isinstance(mask, list) and mask else None
    return (
        frozenset((key, type(value)) for key, value in annotation.items()),
        min(len(first), 6) if isinstance(first, list) else type(first),
        len(annotation.get('keypoints') or ()),
    )


def _counts(annotation: Mapping[str, Any]) -> bool:
    has_no_keypoints = 'keypoints' in annotation and annotation.get('num_keypoints') == 0
    return not (annotation.get('iscrowd') or has_no_keypoints)


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path.replace('\\', '/')))[0]
