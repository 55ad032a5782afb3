"""Check that a split's evaluator can score it, and scores the right thing."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

from mmengine.registry import METRICS

from mmoom.commands.check import scored_file
from mmoom.commands.check.annotations import source_of
from mmoom.commands.check.causes import why_unparsed
from mmoom.commands.check.class_names import Names
from mmoom.commands.check.datasets import Split, class_of
from mmoom.commands.check.findings import Entry
from mmoom.commands.check.metrics import build_metric, coco_of, metrics_in, quietly, task_of
from mmoom.commands.check.trial import MetricFailed, Trial
from mmoom.commands.failure import describe_error
from mmoom.data.classes import class_names_of
from mmoom.data.files import file_flaw
from mmoom.integrations.mmengine.file_names import sources_of

# Shares of the score that the dataset's own file gives. Another file may correct a few boxes.
_RUINED, _LOWER = 0.5, 0.95
# Sound data may score little, since a metric counts only so many objects in an image.
_NOTHING = 0.02
_READ_PACKED_BOXES = ('VOCMetric', 'DOTAMetric')


def check_evaluator(key: str, evaluator: Any, split: Split, classes: int | None) -> list[Names]:
    """`key` is its name in the config. Returns how each metric that decides it reads a label."""
    readings = []
    for settings, dataset in metrics_in(evaluator, split.dataset):
        check = _MetricCheck(key, settings, split)
        with split.findings.trying(check.title), quietly() as folder:
            if check.can_be_built() and dataset is not None and (task := task_of(settings)):
                check.run(dataset, task, classes, folder)
        readings += [check.names] if check.names else []
    return readings


class _MetricCheck:
    def __init__(self, key: str, settings: Mapping[str, Any], split: Split) -> None:
        self._settings, self._split = dict(settings), split
        self._file = str(settings.get('ann_file') or '')
        self._is_of_test = key.startswith('test')
        self.title = f"{key}'s {getattr(settings['type'], '__name__', settings['type'])}"
        self.names: Names | None = None

    def can_be_built(self) -> bool:
        if class_of(self._settings, METRICS) is None:
            self._add('evaluator', 'no metric of that name is registered')
            return False
        # A backend may map the path to another storage.
        is_local = not (self._settings.get('backend_args') or {}).get('path_mapping')
        is_a_file = self._file and is_local and not os.path.isdir(self._file)
        if is_a_file and (flaw := file_flaw(self._file)):
            self._add('evaluator', f'its ann_file is {flaw}')
            return False
        return True

    def run(self, dataset: Any, task: str, classes: int | None, folder: str) -> None:
        sources = [source for source, _ in sources_of(dataset)]
        own_file = source_of(sources[0]) if len(sources) == 1 else ''
        if task == 'keypoints' and 'Coco' in self.title and own_file and not self._file:
            # mmpose would take the file of the last dataset that was built, which may be test's.
            self._settings['ann_file'] = self._file = own_file
        try:
            metric = build_metric(self._settings, dataset, folder)
        except Exception as error:
            cause = (
                f'its ann_file {why}' if (why := why_unparsed(self._file)) else "it can't be built"
            )
            self._add('evaluator', f'{cause}. {describe_error(error.__cause__ or error)}')
            return
        coco, own = coco_of(metric), self._split.names.get(id(sources[0]))
        self.names = self._names_of(metric, task, own)
        trial = Trial(dataset, task, classes, self._split.findings.faulty_images())
        is_own = _is_same_file(self._file, own_file)
        is_scored = not self._settings.get('format_only')
        if coco:
            trial.find_images()
            if is_scored and not self._has_the_images(coco, trial, sources, is_own):
                return
        if self._is_of_test and self._split.is_unlabelled:
            return
        trial.load(coco)
        try:
            score = trial.score(metric, _labels_for(self.names, own, len(class_names_of(dataset))))
        except MetricFailed as failure:
            self._add('evaluator', _why_failed(failure.__cause__, coco))
            return
        if is_scored and type(metric).__name__ in _READ_PACKED_BOXES:
            if moved := trial.moved_boxes():
                self._add('ruined-score', f'{moved}. Put LoadAnnotations after Resize')
        elif coco and score is not None and 0 <= score < _LOWER:
            control = (
                score if is_own else self._control(trial, dataset, own_file, own, task, folder)
            )
            if 0 <= max(score, control) < _NOTHING and not _has_detected_boxes(sources):
                words = [f'perfect predictions score {score:.3f}']
                words += scored_file.keypoint_causes(coco) if task == 'keypoints' else []
                self._add('ruined-score', '; '.join(words))
            else:
                self._judge_score(score, control, scored_file.other_images(coco, trial.files))

    def _names_of(self, metric: Any, task: str, own: Names | None) -> Names | None:
        """Only mmdet's COCO metrics turn a label into a category."""
        if 'boxes' not in task or not hasattr(metric, 'cat_ids') or own is None:
            return None
        if coco := coco_of(metric):
            return scored_file.names_in(coco, own.wanted, self._file)
        return Names(own.source, own.wanted, own.used, None, own.labels, len(own.wanted))

    def _has_the_images(self, coco: Any, trial: Trial, sources: list[Any], is_own: bool) -> bool:
        if unknown := scored_file.unknown_images(coco, trial.files):
            self._add('other-split', unknown)
            return False
        if _has_detected_boxes(sources):
            return True  # the detector may miss an image
        if self._split.findings.totals['unread']:
            return True  # the dataset lacks those images only until they are repaired
        is_subset = any(getattr(source, '_indices', None) is not None for source in sources)
        if (is_subset or not is_own) and (unseen := scored_file.unseen_images(coco, trial.files)):
            self._add('lower-score' if is_subset else 'other-split', unseen)
            return is_subset
        return True

    def _control(
        self, trial: Trial, dataset: Any, own_file: str, own: Names | None, task: str, folder: str
    ) -> float:
        """Even perfect predictions lose points, as in an image with hundreds of objects."""
        try:
            metric = build_metric({**self._settings, 'ann_file': own_file}, dataset, folder)
            labels = _labels_for(self._names_of(metric, task, own), own, 0)
            score = trial.score(metric, labels) if own_file else None
        except Exception:  # the dataset's own file is of another format
            return 1
        return 1 if score is None else score

    def _judge_score(self, score: float, control: float, other_images: str) -> None:
        if score < _LOWER * control:
            words = f"the dataset's own annotations score {score:.3f} against it"
            kind = 'other-split' if other_images or score < _RUINED * control else 'lower-score'
            self._add(kind, '; '.join(filter(None, [words, other_images])))

    def _add(self, kind: str, detail: str) -> None:
        entry = Entry(self._file, f'{self.title}: {detail}') if self._file else None
        self._split.findings.add(kind, entry or Entry(self.title, detail))


def _labels_for(scored: Names | None, own: Names | None, count: int) -> Sequence[int]:
    """By name, so that the score is about the boxes. The order has a comparison of its own."""
    if scored is None or own is None or not own.labels:
        return range(count)
    places = {name: label for label, name in enumerate(scored.labels[: scored.label_limit])}
    return [places.get(name, 0) for name in own.labels]


def _has_detected_boxes(sources: list[Any]) -> bool:
    """Then the samples are a detector's boxes, and have no keypoints to predict."""
    return any(getattr(source, 'bbox_file', None) for source in sources)


def _why_failed(error: Any, coco: Any) -> str:
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    cause = scored_file.lacking(coco, key) if coco and isinstance(key, str) else ''
    return f'{cause or "it fails on perfect predictions"}. {describe_error(error)}'


def _is_same_file(path: str, other: str) -> bool:
    return bool(path and other) and os.path.realpath(path) == os.path.realpath(other)
