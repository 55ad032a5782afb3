"""Check one sample as its dataset describes it, with its files loaded by the pipeline's loaders."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import numpy as np

from mmoom.batch.samples import HostTargets
from mmoom.commands.check.causes import why_missing
from mmoom.commands.check.findings import Entry, Findings, Group, Unnamed
from mmoom.commands.check.instance_masks import note_instance_masks
from mmoom.commands.check.keypoints import note_keypoints
from mmoom.commands.check.overlap import Overlap
from mmoom.commands.check.pixels import note_file, note_pixels
from mmoom.commands.check.targets import note_targets
from mmoom.commands.check.zero_label import note_highest_value
from mmoom.commands.failure import describe_error
from mmoom.data.classes import ClassLimits, class_names_of
from mmoom.data.files import MISSING, FileTest, bad_file_behind, file_flaw, neighbours
from mmoom.data.screen import has_targets
from mmoom.utils.text import counted

_LOADS_PIXELS = re.compile(r'Load(?!.*(Annotation|Proposal|Text))')
_LOADS_TARGETS = re.compile(r'Load.*Annotations')


class RecordCheck:
    """The other transforms take much longer than decoding, so only some samples run them."""

    def __init__(
        self,
        dataset: Any,
        transforms: Sequence[Any],
        limits: ClassLimits,
        overlap: Overlap,
        may_be_unlabelled: bool,
    ) -> None:
        self._dataset, self._failures = dataset, Failures(len(dataset))
        self._limits = with_dataset_classes(limits, dataset)
        self._named = len(class_names_of(dataset))
        self._overlap, self._may_be_unlabelled = overlap, may_be_unlabelled
        self._load_image = next((t for t in transforms if _is_named(t, _LOADS_PIXELS)), None)
        readers = [t for t in transforms if _is_named(t, _LOADS_TARGETS)]
        self._load_mask = next((t for t in readers if getattr(t, 'with_seg', False)), None)
        self._load_instances = next((t for t in readers if getattr(t, 'with_mask', False)), None)
        # A converter may give a dataset's keypoints another skeleton than its metainfo has.
        converts = any(type(t).__name__ == 'KeypointConverter' for t in transforms)
        metainfo = getattr(dataset, 'metainfo', None)
        skeleton = metainfo if isinstance(metainfo, dict) and not converts else {}
        self._keypoints = skeleton.get('num_keypoints')
        # mmrotate's DOTADataset gives every record this size, whatever the file has.
        self._assumed_size = tuple(getattr(dataset, 'img_shape', None) or ())

    def __call__(self, index: int, findings: Findings) -> None:
        record = self._dataset.get_data_info(index)
        missing = _missing_in(findings)
        path = record.get('img_path') or record.get('filename')
        file = str(path) if path else Unnamed(f'sample {index}')
        size = self._size_of(index, record, file, findings)
        if path:
            self._overlap.note(file, record.get('img'), findings)
        note_keypoints(record, size, self._keypoints, file, findings)
        instances = [one for one in record.get('instances') or () if isinstance(one, dict)]
        used = [one for one in instances if not one.get('ignore_flag')]
        if ignored := len(instances) - len(used):
            detail = f'{ignored:,} ignored, as a crowd, as difficult or by bbox_min_size'
            findings.add('dropped-box', Entry(file, detail))
        # A panoptic record has its masks in a picture.
        if self._load_instances and size and instances and 'segments_info' not in record:
            with findings.trying(file):
                ignored += note_instance_masks(record, size, self._load_instances, file, findings)
        findings.totals['instances'] += len(instances)
        findings.totals['ignored instances'] += ignored
        try:
            labels, boxes = _labels_of(record, used), _boxes_of(used)
        except (TypeError, ValueError, OverflowError) as error:
            findings.add('damaged-annotation', Entry(file, f'a bad box or label ({error})'))
            labels = boxes = None
        if self._may_be_unlabelled and labels is not None and labels.tolist() == [-1]:
            labels = None  # it stands for no label
        targets = HostTargets(
            labels, boxes, self._mask_of(index, record, size, file, findings), size
        )
        mask_file = str(record.get('seg_map_path') or '')
        note_targets(targets, self._limits, self._named, file, findings, mask_file)
        findings.totals['absent'] += _missing_in(findings) > missing

        if (answer := has_targets([targets])) is not None:
            findings.totals['with targets' if answer else 'without targets'] += 1
        if size:
            findings.rank('largest', size[0] * size[1], Entry(file, _in_words(size)))
        if used:
            findings.rank('most-crowded', len(used), Entry(file, counted(len(used), 'instance')))

    def _size_of(
        self, index: int, record: dict[str, Any], file: str, findings: Findings
    ) -> tuple[int, ...]:
        """Load the image. Its real size is returned if it has one, or else the annotation's."""
        stated = tuple(record.get(side) for side in ('height', 'width'))
        # A side of 0 was named when the annotations were read.
        is_stated = all(isinstance(side, (int, float)) and side for side in stated)
        claimed: tuple[Any, ...] = stated if is_stated and stated != self._assumed_size else ()
        if self._load_image is not None:
            if not self._loads(self._load_image, index, record, Entry(file, ''), findings):
                return claimed
            note_file(file, findings)
        image = record.get('img')
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
            return claimed
        note_pixels(image, file, findings)
        # A loader that resizes, as some do, keeps the file's size here.
        size = tuple(record.get('ori_shape') or image.shape)[:2]
        if claimed and claimed != size:
            detail = f'the image is {_in_words(size)}, and the annotation says {_in_words(claimed)}'
            findings.add('wrong-size', Entry(file, detail))
        return size

    def _mask_of(
        self, index: int, record: dict[str, Any], size: Sequence[int], file: str, findings: Findings
    ) -> np.ndarray | None:
        path = record.get('seg_map_path')
        if self._load_mask is None or not path:
            return None
        record.setdefault('ori_shape', size)
        if not self._loads(
            self._load_mask, index, record, Entry(str(path), '', picture=file), findings
        ):
            return None
        mask = record.get('gt_seg_map')
        if not isinstance(mask, np.ndarray) or mask.dtype.kind not in 'iu':
            return None
        if mask.ndim == 3:
            detail = f'it has {mask.shape[2]} channels, as a picture in colour does'
            findings.add('mask-value', Entry(str(path), detail, picture=file))
            return None
        if size and mask.ndim == 2 and mask.shape != tuple(size):
            detail = f'the mask is {_in_words(mask.shape)}, and its image {_in_words(size)}'
            findings.add('wrong-size', Entry(str(path), detail, picture=file))
        note_highest_value(mask, bool(record.get('reduce_zero_label')), findings)
        return mask

    def _loads(
        self, transform: Any, index: int, record: dict[str, Any], place: Entry, findings: Findings
    ) -> bool:
        def load(other: int) -> None:
            transform({**record, **self._dataset.get_data_info(other)})

        try:
            loaded, failure = transform(record), None
        except Exception as error:
            failure = error
        if failure is not None:
            self._failures.note(load, index, failure, place, findings)
            return False
        if loaded is None:  # as with ignore_empty=True
            flaw = file_flaw(place.file) or 'a file that the loader passes over'
            _note_bad_file(place, flaw, findings)
            return False
        record.update(loaded)
        return True


class Failures:
    """Tells a bad file from a fault in the pipeline, for a dataset of this length."""

    def __init__(self, length: int) -> None:
        self._length, self._test = length, FileTest()

    def note(
        self,
        load: Callable[[int], Any],
        index: int,
        error: Exception,
        place: Entry,
        findings: Findings,
    ) -> None:
        """`place` has the file that was asked for, and its sample's image."""
        others = [other for other in neighbours(index, self._length) if other != index]
        # Some loaders raise a new error, which has lost the file's name.
        named = bad_file_behind(error) or (
            isinstance(error.__context__, OSError) and bad_file_behind(error.__context__)
        )
        if bad := named or self._test.bad_file(load, index, error, others):
            place = place._replace(file=bad.path or place.file, picture=place.image)
            _note_bad_file(place, bad.flaw, findings)
        else:
            findings.add('pipeline', place._replace(detail=describe_error(error)))


def with_dataset_classes(limits: ClassLimits, dataset: Any) -> ClassLimits:
    """For a model whose config has no num_classes."""
    count = len(class_names_of(dataset)) or None
    return limits._replace(labels=limits.labels or count, masks=limits.masks or count)


def _note_bad_file(place: Entry, flaw: str, findings: Findings) -> None:
    if flaw == MISSING:
        findings.add('missing-file', place._replace(detail=why_missing(place.file)))
    else:
        findings.add('damaged-file', place._replace(detail=flaw))


def _missing_in(findings: Findings) -> int:
    return findings.groups.get('missing-file', Group()).count


def _labels_of(record: dict[str, Any], instances: list[dict[str, Any]]) -> np.ndarray | None:
    if 'instances' in record:
        labels = [one['bbox_label'] for one in instances if _has(one, 'bbox_label')]
        return np.array(labels, np.int64) if labels or not instances else None
    given = np.asarray(record.get('gt_label', record.get('label', 0.0))).reshape(-1)
    return given if given.dtype.kind in 'iu' else None


def _boxes_of(instances: list[dict[str, Any]]) -> np.ndarray | None:
    given = [one['bbox'] for one in instances if _has(one, 'bbox')]
    return np.array(given, np.float64).reshape(len(given), -1) if given else None


def _has(instance: dict[str, Any], key: str) -> bool:
    """A set without annotations may hold empty lists."""
    value = instance.get(key)
    return value is not None and not (isinstance(value, list) and not value)


def _is_named(transform: Any, pattern: re.Pattern[str]) -> bool:
    return any(pattern.match(kind.__name__) for kind in type(transform).__mro__)


def _in_words(size: Sequence[float]) -> str:
    return f'{size[1]:g} wide and {size[0]:g} high'
