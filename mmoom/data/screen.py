"""Look at a batch's targets on the host, before they reach the model."""

from __future__ import annotations

from collections import Counter
from typing import Iterator, NamedTuple, Sequence

from torch import nn

from mmoom.data import boxes, classes
from mmoom.step.samples import HostTargets

# After so many batches that ran with a kind of doubtful target, the model is known to take it.
_TRIALS = 10


class Flaw(NamedTuple):
    """is_certain: neither the model nor the dataset has such a class.

    Some models take other labels, or any box, so for the rest a trial pass decides.
    """

    row: int
    kind: str
    words: str
    is_certain: bool = False


class Screen:
    def __init__(self, model: nn.Module, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        self._limits = classes.limits_of(
            (f'{name} {type(module).__name__}', vars(module))
            for name, module in model.named_modules()
        )
        self._passed: Counter[str] = Counter()
        self._failed: set[str] = set()

    def flaws(self, samples: Sequence[HostTargets]) -> list[Flaw]:
        found = [flaw for row, one in enumerate(samples) for flaw in self._flaws_of(row, one)]
        found += _misfit_masks(samples)
        return [flaw for flaw in found if flaw.is_certain or self._is_open(flaw.kind)]

    def note_trial(self, flaws: Sequence[Flaw], failed: bool) -> None:
        (self._failed if failed else self._passed).update({flaw.kind for flaw in flaws})

    def _is_open(self, kind: str) -> bool:
        return kind in self._failed or self._passed[kind] < _TRIALS

    def _flaws_of(self, row: int, targets: HostTargets) -> Iterator[Flaw]:
        limits, named = self._limits, len(self.class_names)
        for noun, values, limit, ignored in (
            ('label', targets.labels, limits.labels, ()),
            ('mask value', targets.mask, limits.masks, limits.ignored),
        ):
            if values is None or not (count := limit or named):
                continue
            if outside := classes.values_outside(values, count, ignored):
                is_certain = bool(limit and named) and any(
                    value >= named and value >= count and value not in (255, *limits.ignored)
                    for value in outside
                )
                yield Flaw(row, noun, classes.in_words(noun, outside, count), is_certain)
        if targets.boxes is not None:
            for kind, rows in boxes.box_flaws(targets.boxes, targets.size).items():
                if kind in ('non-finite', 'outside'):  # a head may turn them into an index
                    yield Flaw(row, kind, boxes.in_words(kind, len(rows)))


def _misfit_masks(samples: Sequence[HostTargets]) -> list[Flaw]:
    """If no mask has its image's size, the pipeline scales them on purpose."""
    shapes = {row: one.mask.shape for row, one in enumerate(samples) if one.mask is not None}
    misfits = {row: shape for row, shape in shapes.items() if shape[-2:] != samples[row].size}
    return [
        Flaw(row, 'mask size', f"a mask of shape {shape}, which doesn't fit its image")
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
