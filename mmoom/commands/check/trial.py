"""Run one metric on perfect predictions for a few samples, as a validation would."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any, Container, Hashable, Sequence

import numpy as np
from mmengine.structures import BaseDataElement

from mmoom.commands.check import predictions
from mmoom.commands.check.metrics import coco_of
from mmoom.commands.check.scored_file import images_to_try
from mmoom.data.boxes import corners_of
from mmoom.utils.patching import patched

_WITHOUT_A_FILE = 4
_SAME_BOX = 0.7  # their IoU. A quadrilateral grows a little when it becomes a rotated box.
_MOST_SAMPLES = 200  # a top-down dataset has one for each instance


class MetricFailed(Exception):
    """Its cause is the metric's own error. Any other error of a trial is ours."""


class Trial:
    """`faulty` files are passed over. `classes` is the number of the head's."""

    def __init__(
        self, dataset: Any, task: str, classes: int | None, faulty: Container[str]
    ) -> None:
        self._dataset, self._task, self._classes, self._faulty = dataset, task, classes, faulty
        self._samples: list[tuple[dict[str, Any], Any]] = []
        self._indices: dict[Hashable, list[int]] = {}
        self.files: dict[Hashable, str] = {}

    def find_images(self) -> None:
        """Only a metric with a file of its own needs every image's id."""
        for index in range(len(self._dataset)):
            record = self._dataset.get_data_info(index)
            if 'img_id' in record:
                self.files.setdefault(record['img_id'], str(record.get('img_path')))
                self._indices.setdefault(record['img_id'], []).append(index)

    def load(self, coco: Any) -> None:
        indices = list(range(min(len(self._dataset), _WITHOUT_A_FILE)))
        if self._indices:
            chosen = images_to_try(coco, list(self._indices))
            indices = [index for key in chosen for index in self._indices[key]][:_MOST_SAMPLES]
        for index in indices:
            record = self._dataset.get_data_info(index)
            with suppress(Exception):  # the scan names a sample that fails
                if str(record.get('img_path')) not in self._faulty:
                    element = self._dataset[index]['data_samples']
                    if isinstance(element, BaseDataElement):  # not a list of augmented ones
                        self._samples.append((record, element))

    def score(self, metric: Any, labels: Sequence[int]) -> float | None:
        """The metric's first overall score, if any. See `predictions.boxes` for `labels`."""
        samples = []
        for record, element in self._samples:
            sample = element.to_dict()
            if predicted := self._predict(record, sample, metric, labels):
                samples.append({**sample, **predicted})
        if not samples:
            return None
        with ExitStack() as stack:
            if coco := coco_of(metric):  # the other images would count as missed
                ids = list(dict.fromkeys(sample.get('img_id') for sample in samples))
                stack.enter_context(patched(coco, 'getImgIds', lambda *_, **__: ids))
            try:
                metric.process({}, samples)
                scores = metric.compute_metrics(metric.results) if self._computes(metric) else {}
            except Exception as error:
                raise MetricFailed from error
        overall = (score for name, score in scores.items() if not name.endswith('_precision'))
        return next(map(float, overall), None)

    def moved_boxes(self) -> str:
        """For metrics that read the packed boxes. A model's are in the pixels of the file."""
        moved, total = [], 0
        for record, element in self._samples:
            packed = getattr(getattr(element, 'gt_instances', None), 'bboxes', None)
            given = [one['bbox'] for one in record.get('instances', ()) if len(one.get('bbox', ()))]
            if packed is not None and len(packed) and given:
                own = corners_of(np.array(given, float))
                boxes = corners_of(np.asarray(getattr(packed, 'tensor', packed), float))
                moved += [record.get('img_path') for box in boxes if not _is_among(box, own)]
                total += len(boxes)
        words = f'the pipeline moves or scales {len(moved)} of {total} boxes that it takes as true'
        return f'{words}, as in {moved[0]}' if 2 * len(moved) > total else ''

    def _predict(
        self, record: dict[str, Any], sample: dict[str, Any], metric: Any, labels: Sequence[int]
    ) -> dict[str, Any] | None:
        if self._task == 'boxes':
            return predictions.boxes(record, labels, 'segm' in getattr(metric, 'metrics', ()))
        if self._task == 'rotated boxes':
            return predictions.no_rotated_boxes()
        if self._task == 'keypoints':
            # A converter takes the model's keypoints, and those aren't the dataset's.
            converts = any(getattr(metric, f'{side}_converter', None) for side in ('pred', 'gt'))
            return None if converts else predictions.keypoints(record, sample)
        if self._task == 'pixels':
            return predictions.pixels(sample)
        return predictions.class_scores(self._classes) if self._classes else None

    def _computes(self, metric: Any) -> bool:
        """Metrics in the style of Pascal VOC start four processes, which would take longer."""
        is_of_voc = self._task == 'rotated boxes' or type(metric).__name__ == 'VOCMetric'
        return not is_of_voc and not getattr(metric, 'format_only', False)


def _is_among(box: np.ndarray, others: np.ndarray) -> bool:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return bool((shared >= _SAME_BOX * union).any())
