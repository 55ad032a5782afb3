"""Carry file names through collate functions that drop them, as `yolov5_collate` does."""

from __future__ import annotations

import re
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Sequence

from mmengine.dataset import default_collate, pseudo_collate

_KEY = 'mmoom_metainfo'
_MIXING = re.compile('Mosaic|MixUp|CopyPaste', re.IGNORECASE)


def _collate_with_names(collate: Callable[[Any], Any], samples: Sequence[Any]) -> Any:
    batch = collate(samples)
    if isinstance(batch, dict) and isinstance(batch.get('data_samples'), dict):
        elements = [s.get('data_samples') if isinstance(s, dict) else None for s in samples]
        paths = [getattr(element, 'img_path', None) for element in elements]
        # Not a list or a dict, so that memory pinning and casting leave it unchanged.
        batch[_KEY] = SimpleNamespace(metainfo=[dict(img_path=path) for path in paths])
    return batch


def keeping_names(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if getattr(collate, 'func', collate) in (pseudo_collate, default_collate):
        return collate
    return partial(_collate_with_names, collate)


def take_metainfo(batch: Any) -> list[dict[str, Any]] | None:
    """Remove what `keeping_names` added, before the model sees the batch."""
    added = batch.pop(_KEY, None) if isinstance(batch, dict) else None
    return None if added is None else added.metainfo


def mixes_images(dataset: Any) -> bool:
    if any(_MIXING.search(type(transform).__name__) for transform in transforms_of(dataset)):
        return True
    return any(map(mixes_images, wrapped_by(dataset)))


def sources_of(dataset: Any, later: tuple[Any, ...] = ()) -> Iterator[tuple[Any, list[Any]]]:
    """Each innermost dataset, with the transforms that its samples go through."""
    transforms = (*transforms_of(dataset), *later)
    if not (inner := wrapped_by(dataset)):
        yield dataset, list(transforms)
    for one in inner:
        yield from sources_of(one, transforms)


def transforms_of(dataset: Any) -> list[Any]:
    """A pipeline is a Compose, or in MultiImageMixDataset a plain list."""
    pipeline = getattr(dataset, 'pipeline', None)
    return list(pipeline if isinstance(pipeline, list) else getattr(pipeline, 'transforms', ()))


def wrapped_by(dataset: Any) -> list[Any]:
    inner = [getattr(dataset, 'dataset', None), *getattr(dataset, 'datasets', ())]
    return [
        one for one in inner if hasattr(one, '__getitem__') and not isinstance(one, (str, dict))
    ]
