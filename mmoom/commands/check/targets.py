"""Turn the flaws of one sample's boxes, labels and mask into findings."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from mmoom.batch.samples import HostTargets
from mmoom.commands.check.findings import Entry, Findings
from mmoom.data import boxes, classes

_MOST_BOXES = 100


def note_targets(
    targets: HostTargets,
    limits: classes.ClassLimits,
    named: int,
    file: str,
    findings: Findings,
    mask_file: str = '',
) -> None:
    """`named` is the number of classes in metainfo."""
    found = targets.boxes
    if found is not None and len(found):
        flaws = boxes.box_flaws(found, targets.size)
        for kind, rows in flaws.items():
            first = ', '.join(f'{value:g}' for value in found[rows[0]])
            detail = f'{boxes.in_words(kind, len(rows))}: ({first}){" and more" * (len(rows) > 1)}'
            findings.add(f'{kind}-box', _with_boxes(file, detail, found, rows))
        if not flaws and found.shape[1] == 4 and targets.size:
            _note_overhang(found, targets.size, file, findings)
    if targets.labels is not None and limits.labels:
        _note_labels(targets.labels, found, limits.labels, named, file, findings)
    mask = targets.mask
    if mask is None or not limits.masks:
        return
    if wrong := classes.values_outside(mask, limits.masks, limits.ignored):
        *_, ys, xs = np.nonzero(np.isin(np.atleast_2d(mask), wrong))
        area = [float(end) for end in (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]
        detail = f'{classes.in_words("value", wrong, limits.masks)}, in {len(xs):,} pixels'
        entry = Entry(mask_file or file, detail, [area], 1, file)
        findings.add('mask-value', _blamed(entry, wrong, named))


def _note_labels(
    labels: np.ndarray,
    found: np.ndarray | None,
    count: int,
    named: int,
    file: str,
    findings: Findings,
) -> None:
    if wrong := classes.values_outside(labels, count):
        entry = Entry(file, classes.in_words('label', wrong, count))
        if found is not None and len(found) == len(labels):
            entry = _with_boxes(file, entry.detail, found, np.flatnonzero(np.isin(labels, wrong)))
        findings.add('label', _blamed(entry, wrong, named))


def _blamed(entry: Entry, wrong: Sequence[int], named: int) -> Entry:
    """A class that metainfo names is one that the head lacks."""
    if not all(0 <= value < named for value in wrong):
        return entry
    detail = f'{entry.detail}. metainfo names {named}, so num_classes is too low'
    return entry._replace(detail=detail, is_of_the_set_up=True)


def _note_overhang(found: np.ndarray, size: Sequence[int], file: str, findings: Findings) -> None:
    """Formats differ by one pixel in where they count from."""
    left, top, right, bottom = found.T.tolist()
    if (most := max(-min(left), -min(top), max(right) - size[1], max(bottom) - size[0])) > 1:
        findings.add('overhang', Entry(file, f'by {most:.3g} pixels'))


def _with_boxes(file: str, detail: str, found: np.ndarray, bad: np.ndarray) -> Entry:
    order = [*bad, *np.setdiff1d(np.arange(len(found)), bad)][:_MOST_BOXES]
    with np.errstate(all='ignore'):
        corners = boxes.corners_of(found[order].astype(float))
    is_finite = np.isfinite(corners).all(1)
    return Entry(file, detail, corners[is_finite].tolist(), int(is_finite[: len(bad)].sum()))
