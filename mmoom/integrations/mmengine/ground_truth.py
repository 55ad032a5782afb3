"""A metric that holds the whole dataset's ground truth takes a left-out sample for a miss."""

from __future__ import annotations

import functools
import os
import re
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

from torch.utils.data import Dataset

from mmoom.utils.patching import patched

_FILE_NAME = re.compile(r'(^|_)(ann[a-z]*|gts?|labels?|truth)_?(file|path|dir|folder|json)')
_ANNOTATION_APIS = ('COCO', 'LVIS')
# Others have `img_ids` too, but ignore it for some of their scores.
_NARROWABLE = ('mmdet.evaluation.metrics.coco_metric', 'CocoMetric.compute_metrics')


def needs_every_sample(metric: Any) -> bool:
    return bool(_ground_truth_of(metric)) and not _can_narrow(metric)


@contextmanager
def narrowed(metric: Any) -> Iterator[None]:
    """It scores only the samples of its results, and keeps no ground truth built from them."""
    before, held = dict(vars(metric)), _ground_truth_of(metric)
    with ExitStack() as stack:
        if _can_narrow(metric):
            compute = functools.partial(_on_own_images, metric, metric.compute_metrics)
            stack.enter_context(patched(metric, 'compute_metrics', compute))
        try:
            yield
        finally:
            for name in _ground_truth_of(metric) - held:
                setattr(metric, name, before.get(name))


def _on_own_images(metric: Any, compute: Callable[[Any], Any], results: list[Any]) -> Any:
    ids = [truth['img_id'] for truth, _ in results]
    wanted = set(ids if metric.img_ids is None else metric.img_ids)
    with patched(metric, 'img_ids', [one for one in ids if one in wanted]):
        return compute(results)


def _can_narrow(metric: Any) -> bool:
    compute = getattr(type(metric), 'compute_metrics', None)
    return (
        tuple(getattr(compute, name, '') for name in ('__module__', '__qualname__')) == _NARROWABLE
    )


def _ground_truth_of(metric: Any) -> set[str]:
    """The names of the attributes that hold it."""
    return {name for name, value in vars(metric).items() if _is_ground_truth(name, value)}


def _is_ground_truth(name: str, value: Any) -> bool:
    if isinstance(value, (str, os.PathLike)):
        return bool(value and _FILE_NAME.search(name))
    return any(kind is Dataset or kind.__name__ in _ANNOTATION_APIS for kind in type(value).__mro__)
