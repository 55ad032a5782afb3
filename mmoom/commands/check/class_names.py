"""Compare the class names of a config, of its annotations, of its splits and of its head."""

from __future__ import annotations

import difflib
from collections import Counter
from dataclasses import dataclass, field
from typing import Iterable, Sequence

from mmoom.commands.check.findings import Entry, Findings
from mmoom.utils.text import counted, listed


@dataclass
class Names:
    """The class names of one dataset, or of an evaluator.

    wanted: those of the config.
    used: how many instances each has, where we can see the raw annotations.
    declared: the annotations' own list of classes in the order of its labels, if they have one.
    labels: the class of each label. It is empty if the data has numbers, and names are only shown.
    label_limit: an evaluator raises an error for a predicted label that is not below it.
    keypoints: their names, in the order of the annotations.
    """

    source: str
    wanted: Sequence[str]
    used: Counter[str] = field(default_factory=Counter)
    declared: Sequence[str] | None = None
    labels: Sequence[str] = ()
    label_limit: int | None = None
    keypoints: Sequence[str] = ()

    def has(self, name: str) -> bool:
        return not self.used or self.used[name] > 0


def judge_names(names: Names, used_anywhere: set[str], findings: Findings) -> None:
    """A class may be rare, and a config may take only some classes. Both together are a fault."""
    known = list(names.used if names.declared is None else names.declared)
    spare = {name.lower().strip(): name for name in known if name not in names.wanted}
    for name in names.wanted if known else ():
        if name in known:
            if not names.has(name):
                findings.add('unused-class', Entry(names.source, repr(name)))
            continue
        near = difflib.get_close_matches(name.lower().strip(), spare, 1, 0.8)
        is_mismatch = bool(spare) and (bool(near) or name not in used_anywhere)
        # A declared class that is missing moves the labels of those after it.
        shifts = names.declared is not None and any(
            later in known for later in names.wanted[names.wanted.index(name) :]
        )
        if not is_mismatch and not shifts:
            findings.add('unused-class', Entry(names.source, repr(name)))
            continue
        theirs = [spare[near[0]]] if near else list(spare.values()) or known
        detail = f'{name!r} is not in the annotations, which have {_quoted(theirs)}'
        findings.add('class-names', Entry(names.source, detail))
    order = [name for name in names.declared or () if name in names.wanted]
    if order != [name for name in names.wanted if name in order]:
        detail = f'the {counted(len(order), "label")} stand for {_quoted(order)}'
        findings.add('class-order', Entry(names.source, detail))


def judge_doubled_names(names: Names, head: int | None, findings: Findings) -> None:
    """Each copy of a name takes a label. That trains if the head has room for them all."""
    room = head or len(names.wanted)
    if any(map(names.has, names.labels[room:])):
        for name, times in Counter(names.labels).items():
            if times > max(1, names.wanted.count(name)):
                detail = (
                    f'{name!r} is the name of {times} categories, '
                    f'so there are {len(names.labels)} labels, and not {len(names.wanted)}'
                )
                findings.add('doubled-class', Entry(names.source, detail))


def compare_labels(trained: Names, other: Names, head: int | None, findings: Findings) -> None:
    """A model learns the labels of `trained`, and `other` reads them in its own way."""
    moved = [
        f'{name!r} is label {label} here, and {trained.labels.index(name)} in {trained.source}'
        for label, name in enumerate(other.labels)
        if name in trained.labels and name not in trained.labels[label : label + 1]
        if other.has(name)
    ]
    if moved:
        findings.add('label-order', Entry(other.source, '; '.join(moved[:3])))
    if other.label_limit is not None and (beyond := trained.labels[other.label_limit : head]):
        absent = [name for name in trained.labels if name not in other.labels]
        detail = (
            f'it has {other.label_limit} of the {len(trained.labels)} categories that the '
            f'model learns, and lacks {_quoted(absent or beyond)}'
        )
        findings.add('missing-category', Entry(other.source, detail))


def compare_head(
    head: int, predicted: int, trained: Sequence[Names], scored: Sequence[Names], findings: Findings
) -> None:
    """`predicted` is the number of labels that the model can give. `scored` are the metrics'."""
    counts = [max(len(names.labels), len(names.wanted)) for names in trained]
    if not counts or not all(counts) or head <= max(counts):
        return
    detail = f'num_classes is {head}, and the data has {max(counts)}'
    limits = [names.label_limit for names in scored if names.label_limit is not None]
    raises = predicted > max(counts) and any(predicted > limit for limit in limits)
    findings.add('too-many-classes' if raises else 'spare-classes', Entry('model', detail))


def _quoted(names: Iterable[str]) -> str:
    return listed([repr(name) for name in names], 8)
