"""How many classes a model has, and which labels or mask values don't fit them."""

from __future__ import annotations

import re
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from mmoom.batch.samples import Flaw

WRONG_CLASS = 'wrong class'  # a kind of flaw
# A proposal head has one class, whatever the labels are.
_AGNOSTIC = re.compile(r'rpn', re.IGNORECASE)
_DENSE = re.compile(r'seg|semantic|decode_head|auxiliary_head', re.IGNORECASE)
_USUAL_IGNORED = 255
_FEW_VALUES = 64  # for which Python is faster than NumPy


class ClassLimits(NamedTuple):
    """The number of classes for labels and for masks, where known, and the ignored mask values."""

    labels: int | None
    masks: int | None
    ignored: frozenset[int]


def limits_of(parts: Iterable[tuple[str, Mapping[str, Any]]]) -> ClassLimits:
    """`parts` are a model's modules, or its config's dicts: a name with the type, and settings."""
    counts, ignored = {}, set()
    for name, settings in parts:
        if name.startswith('language_model'):  # its labels are places in a prompt
            return ClassLimits(None, None, frozenset([_USUAL_IGNORED]))
        if (count := _count_in(settings)) and not _AGNOSTIC.search(name):
            counts[name] = count
        if type(settings.get('ignore_index')) is int:
            ignored.add(settings['ignore_index'])
    # A backbone may still have the classifier of its pretraining.
    heads = {name: n for name, n in counts.items() if 'head' in name.lower()} or counts
    if not heads:
        return ClassLimits(None, None, frozenset(ignored | {_USUAL_IGNORED}))
    sparse = [n for name, n in heads.items() if not _DENSE.search(name)] or [*heads.values()]
    dense = [n for name, n in heads.items() if _DENSE.search(name)] or [max(sparse)]
    if all(value < 0 for value in ignored):  # such as torch's own default, -100
        ignored.add(_USUAL_IGNORED)
    # A mask for one sigmoid output holds 0 and 1.
    return ClassLimits(_tightest(sparse), max(2, _tightest(dense)), frozenset(ignored))


def _count_in(settings: Mapping[str, Any]) -> int:
    """A panoptic head reads masks of all classes, though it may predict fewer."""
    own, things, stuff = (
        count if type(count := settings.get(f'num_{kind}classes')) is int else 0
        for kind in ('', 'things_', 'stuff_')
    )
    return max(own, things + stuff, 0)


def _tightest(counts: Sequence[int]) -> int:
    """Targets must fit every head, but for the binary ones, which predict edges or objectness."""
    return min((count for count in counts if count > 2), default=max(counts))


def class_names_of(dataset: Any) -> Sequence[str]:
    metainfo = getattr(dataset, 'metainfo', None)
    classes = metainfo.get('classes') if isinstance(metainfo, Mapping) else None
    return [str(name) for name in classes] if isinstance(classes, (list, tuple)) else ()


def values_outside(values: np.ndarray, count: int, ignored: Iterable[int] = ()) -> list[int]:
    """The distinct values that are neither one of `count` classes nor ignored."""
    if values.size <= _FEW_VALUES:
        found = {value for value in values.ravel().tolist() if not 0 <= value < count}
        return sorted(found.difference(ignored)) if found else []
    # Read as unsigned, a negative value is huge, so one pass finds both kinds.
    highest = int(values.view(f'u{values.itemsize}').max())
    if highest < count:
        return []
    if highest <= 255:  # the usual mask with ignored pixels. Bytes are eight times less to read.
        values = values.astype(np.uint8, copy=False)
    is_outside = (values >= count) if highest <= 255 else (values >= count) | (values < 0)
    for value in ignored:
        if highest > 255 or 0 <= value <= 255:
            is_outside &= values != value
    return np.unique(values[is_outside]).tolist() if is_outside.any() else []


def in_words(noun: str, values: Sequence[int], count: int) -> Flaw:
    shown = ', '.join(map(str, values[:5])) + ' and more' * (len(values) > 5)
    valid = f'0 to {count - 1}' if count > 1 else 'only 0'
    words = f'the {noun}{"s" * (len(values) > 1)} {shown} (the classes are {valid})'
    return Flaw.of(WRONG_CLASS, words)
