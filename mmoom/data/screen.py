"""Look at a batch's targets on the host, before they reach the model."""

from __future__ import annotations

from collections import Counter
from typing import Hashable, Iterator, NamedTuple, Sequence

from torch import nn

from mmoom.batch.samples import HostTargets
from mmoom.data import boxes, classes

# After so many batches that ran with a kind of doubtful target, the model is known to take it.
_TRIALS = 10
# Some models take any label, so their values are not tried one by one for ever.
_TRIALS_OF_ANY_VALUE = 100


class Doubt(NamedTuple):
    """A target that looks wrong. Some models take other labels, or any box, so a pass decides."""

    row: int
    noun: str
    words: str
    values: tuple[int, ...] = ()

    @property
    def kind(self) -> tuple[str, tuple[int, ...]]:
        return self.noun, self.values

    @property
    def is_a_class(self) -> bool:
        return bool(self.values)


class Screen:
    def __init__(self, model: nn.Module, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self._limits = classes.limits_of(
            (f'{name} {type(module).__name__}', vars(module))
            for name, module in model.named_modules()
        )
        self._passed: Counter[Hashable] = Counter()
        self._failed: set[Hashable] = set()

    def doubts(self, samples: Sequence[HostTargets]) -> list[Doubt]:
        found = [doubt for row, one in enumerate(samples) for doubt in self._doubts_of(row, one)]
        return list(filter(self._is_open, found + _misfit_masks(samples)))

    def note_passed(self, doubts: Sequence[Doubt]) -> None:
        self._passed.update({key for doubt in doubts for key in (doubt.kind, doubt.noun)})

    def note_failed(self, doubts: Sequence[Doubt]) -> None:
        self._failed.update(doubt.kind for doubt in doubts)

    def has_passed(self, doubt: Doubt) -> bool:
        return doubt.kind in self._passed and doubt.kind not in self._failed

    def _is_open(self, doubt: Doubt) -> bool:
        passed = self._passed
        is_trusted = passed[doubt.kind] >= _TRIALS or passed[doubt.noun] >= _TRIALS_OF_ANY_VALUE
        return doubt.kind in self._failed or not is_trusted

    def _doubts_of(self, row: int, targets: HostTargets) -> Iterator[Doubt]:
        limits, named = self._limits, len(self.class_names)
        for noun, values, limit, ignored in (
            ('label', targets.labels, limits.labels, ()),
            ('mask value', targets.mask, limits.masks, limits.ignored),
        ):
            if values is None or not (count := limit or named):
                continue
            if outside := classes.values_outside(values, count, ignored):
                yield Doubt(row, noun, classes.in_words(noun, outside, count), tuple(outside))
        if targets.boxes is not None:
            for kind, rows in boxes.box_flaws(targets.boxes, targets.size).items():
                if kind in ('non-finite', 'outside'):  # a head may turn them into an index
                    yield Doubt(row, kind, boxes.in_words(kind, len(rows)))


def _misfit_masks(samples: Sequence[HostTargets]) -> list[Doubt]:
    """If no mask has its image's size, the pipeline scales them on purpose."""
    shapes = {row: one.mask.shape for row, one in enumerate(samples) if one.mask is not None}
    misfits = {row: shape for row, shape in shapes.items() if shape[-2:] != samples[row].size}
    return [
        Doubt(row, 'mask size', f"a mask of shape {shape}, which doesn't fit its image")
        for row, shape in misfits.items()
        if len(misfits) < len(shapes)
    ]


def has_targets(samples: Sequence[HostTargets]) -> bool | None:
    """None if these samples have no place for one. A mask needs more than its background."""
    answers = []
    for one in samples:
        answers += [found.size > 0 for found in (one.labels, one.boxes) if found is not None]
        if one.mask is not None:
            answers.append(bool(classes.values_outside(one.mask, 1, [255])))
    return any(answers) if answers else None
