"""Find splits that store their masks alike, while only one has `reduce_zero_label`."""

from __future__ import annotations

import numpy as np

from mmoom.commands.check.findings import Entry, Findings


def note_highest_value(mask: np.ndarray, is_reduced: bool, findings: Findings) -> None:
    """`mask` is as it was loaded. The value is noted as its file has it."""
    # In a byte, the ignored 255 wraps round to 0.
    if above := int((mask.astype(np.uint8, copy=False) + 1).max(initial=0)):
        findings.seen['highest in masks'].add((above - 1 + is_reduced, is_reduced))


def compare_zero_labels(trained: Findings, other: Findings, name: str) -> None:
    """The settings may differ for a reason, but then the files' values differ too."""
    own, learnt = (_highest(one) for one in (other, trained))
    for is_reduced, value in own.items():
        if is_reduced not in learnt and learnt.get(not is_reduced) == value:
            detail = (
                f'reduce_zero_label is {is_reduced} here and {not is_reduced} in train, though '
                f'the masks of both have values up to {value}'
            )
            other.add('label-order', Entry(f'{name}_dataloader', detail))


def _highest(findings: Findings) -> dict[bool, int]:
    return {is_reduced: value for value, is_reduced in sorted(findings.seen['highest in masks'])}
