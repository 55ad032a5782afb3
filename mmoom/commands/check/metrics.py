"""Build a config's metrics so that they write nothing of their own, and say nothing."""

from __future__ import annotations

import copy
import io
import os
import tempfile
import warnings
from contextlib import contextmanager, redirect_stdout
from typing import Any, Iterator, Mapping

from mmengine.logging import MMLogger
from mmengine.registry import METRICS

from mmoom.commands.check.datasets import class_of
from mmoom.integrations.mmengine.file_names import wrapped_by
from mmoom.utils.patching import patched

# The metrics that we run, and what each scores. Of any other, we know neither what it needs of a
# prediction, nor where it writes.
_TASKS = {
    'mmdet.CocoMetric': 'boxes',
    'mmdet.VOCMetric': 'boxes',
    'mmrotate.DOTAMetric': 'rotated boxes',
    'mmrotate.RotatedCocoMetric': 'rotated boxes',
    'mmseg.IoUMetric': 'pixels',
    'mmpretrain.Accuracy': 'class',
    'mmpretrain.SingleLabelMetric': 'class',
    **{
        f'mmpose.{name}': 'keypoints'
        for name in ('CocoMetric', 'CocoWholeBodyMetric', 'PCKAccuracy', 'AUC', 'EPE', 'NME')
    },
}
_OUTPUTS = ('outfile_prefix', 'output_dir')


def metrics_in(evaluator: Any, dataset: Any) -> Iterator[tuple[Mapping[str, Any], Any]]:
    """Each metric's settings, and the dataset that it scores. That is None if we can't tell."""
    has_own_class = False
    if isinstance(evaluator, Mapping) and 'metrics' in evaluator:
        has_own_class = evaluator.get('type', 'Evaluator') != 'Evaluator'
        is_by_dataset = 'MultiDataset' in str(evaluator.get('type'))
        evaluator = evaluator['metrics']
    metrics = list(evaluator) if isinstance(evaluator, (list, tuple)) else [evaluator]
    datasets = [dataset] * len(metrics)
    if has_own_class:
        parts = wrapped_by(dataset) if is_by_dataset else []
        datasets = parts if len(parts) == len(metrics) else [None] * len(metrics)
    for settings, scored in zip(metrics, datasets):
        if isinstance(settings, Mapping) and 'type' in settings:
            yield settings, scored


def task_of(settings: Mapping[str, Any]) -> str | None:
    if (kind := class_of(settings, METRICS)) is None:
        return None
    return _TASKS.get(f'{kind.__module__.partition(".")[0]}.{kind.__name__}')


@contextmanager
def quietly() -> Iterator[str]:
    """Yields a folder for the metric's files. A table of perfect scores would only puzzle."""
    silence = patched(MMLogger.get_current_instance(), 'disabled', True)
    scratch = tempfile.TemporaryDirectory(prefix='mmoom_')
    with scratch as folder, silence, redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        yield folder


def build_metric(settings: Mapping[str, Any], dataset: Any, folder: str) -> Any:
    outputs = {key: os.path.join(folder, key) for key in _OUTPUTS if settings.get(key)}
    metric = METRICS.build({**copy.deepcopy(settings), **outputs})
    metric.dataset_meta = dataset.metainfo
    return metric


def coco_of(metric: Any) -> Any:
    """The annotation file that it has read, as a COCO object, or None."""
    return getattr(metric, '_coco_api', None) or getattr(metric, 'coco', None)
