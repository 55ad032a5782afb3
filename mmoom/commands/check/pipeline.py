"""Check one sample as it comes out of the whole pipeline, with its wrappers and mosaics."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any, Container

import torch
from mmengine.runner import set_random_seed

from mmoom.commands.check.findings import Entry, Findings, Unnamed
from mmoom.commands.check.keypoints import note_counts
from mmoom.commands.check.pixels import note_pixels
from mmoom.commands.check.records import Failures, with_dataset_classes
from mmoom.commands.check.targets import note_targets
from mmoom.data.classes import ClassLimits, class_names_of
from mmoom.data.screen import has_targets
from mmoom.integrations.mmengine.file_names import mixes_images
from mmoom.integrations.mmengine.targets import host_targets
from mmoom.utils.trees import leaves, tensors_in

_OF_LOADING = ('missing-file', 'damaged-file', 'pipeline')
# A crop or a mosaic may leave boxes with no area or outside the image, and that is no fault.
_AFTER_TRANSFORMS = ('non-finite-box', 'label', 'mask-value', 'pixel-range', *_OF_LOADING)


class PipelineCheck:
    """`is_all`: the dataset has no records to check, so this is all that we learn of it.

    unsafe: images whose masks could crash the process that draws them.
    """

    def __init__(
        self, dataset: Any, limits: ClassLimits, is_all: bool, unsafe: Container[str]
    ) -> None:
        self._dataset, self._is_all, self._unsafe = dataset, is_all, unsafe
        self._failures = Failures(len(dataset))
        self._limits = with_dataset_classes(limits, dataset)
        self._named = len(class_names_of(dataset))
        self._is_mixed = mixes_images(dataset)

    def __call__(self, index: int, findings: Findings) -> None:
        file: str = Unnamed(f'sample {index}')
        with suppress(Exception):
            file = str(self._dataset.get_data_info(index)['img_path'])
        if file in self._unsafe or (self._unsafe and self._is_mixed):
            return
        own = Findings(totals=Counter(['through the pipeline']))
        self._check(index, file, own)
        if not self._is_all:
            own.groups = {kind: own.groups[kind] for kind in _AFTER_TRANSFORMS}
            own.looks.clear()
            own.seen['through the pipeline'].add(file)
        for kind, group in [*own.groups.items(), *own.looks.items()]:
            group.entries = [self._placed(kind, entry) for entry in group.entries]
        findings.merge(own)

    def _check(self, index: int, file: str, findings: Findings) -> None:
        try:
            sample, failure = self._load(index), None
        except Exception as error:
            failure = error
        if failure is not None:
            self._failures.note(self._load, index, failure, Entry(file, ''), findings)
            return
        paths = (getattr(leaf, 'img_path', None) for leaf in leaves(sample))
        file = next((path for path in paths if isinstance(path, str)), file)
        note_counts(sample, findings)
        targets = host_targets(sample)
        for one in targets:
            note_targets(one, self._limits, self._named, file, findings)
        if (answer := has_targets(targets)) is not None:
            findings.totals['with targets' if answer else 'without targets'] += 1
        inputs = sample.get('inputs', sample) if isinstance(sample, dict) else sample
        for image in tensors_in(inputs)[:1]:
            if image.dim() == 3 and image.numel():
                image = image if image.dtype == torch.uint8 else image.float()
                note_pixels(image.detach().permute(1, 2, 0).numpy(), file, findings)

    def _load(self, index: int) -> Any:
        set_random_seed(index)  # so that the findings don't depend on the number of cores
        return self._dataset[index]

    def _placed(self, kind: Any, entry: Entry) -> Entry:
        entry = entry._replace(is_mixed=self._is_mixed)
        if self._is_all or kind in _OF_LOADING:
            return entry
        remark = ' (mixed with other images)' * self._is_mixed
        return entry._replace(boxes=(), detail=f'{entry.detail}, after the pipeline{remark}')
