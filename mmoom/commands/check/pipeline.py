"""Check one sample as it comes out of the whole pipeline, with its wrappers and mosaics."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from mmengine.runner import set_random_seed

from mmoom.commands.check.findings import Entry, Findings
from mmoom.commands.check.pixels import note_pixels
from mmoom.commands.check.records import Failures, with_dataset_classes
from mmoom.commands.check.targets import note_targets
from mmoom.data.classes import ClassLimits
from mmoom.data.screen import has_targets
from mmoom.integrations.mmengine.file_names import mixes_images
from mmoom.integrations.mmengine.targets import host_targets
from mmoom.utils.trees import leaves, tensors_in

# A crop or a mosaic may leave boxes with no area or outside the image, and that is no fault.
_AFTER_TRANSFORMS = ('non-finite-box', 'label', 'mask-value', 'missing-file', 'damaged-file')


class PipelineCheck:
    """`is_all`: the dataset has no records to check, so this is all that we learn of it."""

    def __init__(self, dataset: Any, limits: ClassLimits, is_all: bool) -> None:
        self._dataset, self._is_all = dataset, is_all
        self._failures = Failures(len(dataset))
        self._limits = with_dataset_classes(limits, dataset)
        self._remark = ' (mixed with other images)' * mixes_images(dataset)

    def __call__(self, index: int, findings: Findings) -> None:
        own = findings if self._is_all else Findings()
        self._check(index, own)
        if own is not findings:
            for kind in (*_AFTER_TRANSFORMS, 'pixel-range', 'pipeline'):
                for entry in own.groups[kind].entries:
                    findings.add(kind, entry._replace(boxes=(), detail=self._where(kind, entry)))
            findings.totals.update(own.totals)

    def _check(self, index: int, findings: Findings) -> None:
        file = f'sample {index}'
        with suppress(Exception):
            file = str(self._dataset.get_data_info(index)['img_path'])
        try:
            sample, failure = self._load(index), None
        except Exception as error:
            failure = error
        if failure is not None:
            self._failures.note(self._load, index, failure, file, findings)
            return
        paths = (getattr(leaf, 'img_path', None) for leaf in leaves(sample))
        file = next((path for path in paths if isinstance(path, str)), file)
        targets = host_targets(sample)
        for one in targets:
            note_targets(one, self._limits, file, findings)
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

    def _where(self, kind: str, entry: Entry) -> str:
        is_of_a_file = kind in ('missing-file', 'damaged-file', 'pipeline')
        return entry.detail if is_of_a_file else f'{entry.detail}, after the pipeline{self._remark}'
