"""What the log and the events say about a batch's samples."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from mmoom.utils.tensors import floats_in, values_of
from mmoom.utils.text import listed

_MOST_NAMED = 32
_MOST_FILES_COUNTED = 1000
# No sensor or normalisation gives such a value, and its square nearly overflows float32.
_ABSURD = 1e15


class Flaw(str):
    """Words for what looks wrong with a sample. Those of a `kind` differ only in numbers."""

    kind: str

    @classmethod
    def of(cls, kind: str, words: str) -> Flaw:
        flaw = cls(words)
        flaw.kind = kind
        return flaw


def kinds_of(flaws: Iterable[str]) -> set[str]:
    return {getattr(flaw, 'kind', flaw) for flaw in flaws}


@dataclass
class Sample:
    """docs/events.md describes the fields."""

    file: str
    size: tuple[int, ...] = ()
    instances: int = 0
    flaws: list[str] = field(default_factory=list)
    mixed: bool = False
    rank: int = 0
    boxes: list[list[float]] = field(default_factory=list)
    bad_boxes: list[int] = field(default_factory=list)
    largest: float = 0.0
    original_size: tuple[int, ...] = ()
    is_named: bool = True  # false if `file` is only its place in the batch

    @property
    def name(self) -> str:
        return f'{self.file} (mixed with other images)' if self.mixed else self.file

    @property
    def name_and_size(self) -> str:
        facts = ['x'.join(map(str, self.size))] if self.size else []
        facts += [f'{self.instances} boxes'] if self.instances else []
        return f'{self.name} ({", ".join(facts)})' if facts else self.name

    @property
    def name_and_sizes(self) -> str:
        """In evaluation, masks are scaled back to the file's own size, which may be far larger."""
        if not self.original_size or self.original_size == self.size:
            return self.name_and_size
        return f'{self.name_and_size}, whose file is {"x".join(map(str, self.original_size))}'


class HostTargets(NamedTuple):
    """One sample's targets, where they are in host memory. `size` is its image's."""

    labels: np.ndarray | None = None
    boxes: np.ndarray | None = None
    mask: np.ndarray | None = None
    size: Sequence[int] = ()


class Contents(NamedTuple):
    """What is known of a batch before it runs, with no wait for a device.

    length: its samples, or 1 if that is unclear.
    unloaded: those that were meant for it, and could not be loaded.
    """

    length: int
    targets: Sequence[HostTargets] = ()
    unloaded: Sequence[Sample] = ()


def as_event(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    flawed_first = sorted(samples, key=lambda sample: not sample.flaws)
    return [asdict(sample) for sample in flawed_first[:_MOST_NAMED]]


def flaws_in_words(samples: Iterable[Sample]) -> list[str]:
    return [f'{one.name} has {" and ".join(one.flaws)}.' for one in samples if one.flaws]


def batch_in_words(samples: Sequence[Sample]) -> list[str]:
    """A sentence, if any of them has a name."""
    names = listed([sample.name for sample in samples])
    return [f'The batch: {names}.'] if any(sample.is_named for sample in samples) else []


def count_files(counts: Counter[str], samples: Iterable[Sample]) -> None:
    """Rare files are forgotten, so that the counts stay small."""
    counts.update(sample.file for sample in samples if sample.is_named)
    if len(counts) > 2 * _MOST_FILES_COUNTED:
        for file, _ in counts.most_common()[_MOST_FILES_COUNTED:]:
            del counts[file]


def largest_value(images: Sequence[Tensor]) -> float:
    """The largest magnitude in the finite images. It makes no copy, since memory may be full."""
    found = (values_of(image) for image in images if not image.is_complex())
    ends = [end for one in found if one is not None and one.numel() for end in _ends(one.detach())]
    return max((abs(end) for end in ends if math.isfinite(end)), default=0.0)


def _ends(values: Tensor) -> tuple[float, float]:
    try:
        return float(values.min()), float(values.max())
    except RuntimeError:  # torch has no such kernel for some types, such as uint16
        return _ends(values.float()) if values.dtype != torch.float32 else (0.0, 0.0)


def value_flaws(tensor: Tensor, noun: str) -> list[str]:
    if not (found := floats_in(tensor)):
        return []
    tensor = found[0]
    counts = {'NaN': int(tensor.isnan().sum()), 'infinite': int(tensor.isinf().sum())}
    flaws: list[str] = [
        Flaw.of(f'{kind} {noun}', f'{count:,} {kind} {noun}')
        for kind, count in counts.items()
        if count
    ]
    if not flaws and (largest := float(tensor.abs().max())) > _ABSURD:
        flaws.append(Flaw.of(f'large {noun}', f'{noun} as large as {largest:.1e}'))
    return flaws
