"""The rescues that a batch can have, from the lightest to the last resort."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from mmoom.oom.rescues.choose_blocks import Blocks
from mmoom.oom.rescues.loss_weights import divide
from mmoom.step.work import Part


@dataclass(frozen=True)
class Plan:
    """`early` splits before the preprocessor, for when padding or its copies are the trouble."""

    blocks: Blocks = field(default_factory=dict)
    parts: int = 1
    early: bool = False

    @property
    def is_bit_exact(self) -> bool:
        return self.parts == 1 and all(chunks == 1 for chunks in self.blocks.values())

    def split(self, size: int, kept: Sequence[int] | None = None) -> list[Part]:
        """`kept` leaves out the other samples of the batch."""
        if self.parts == 1:
            return [Part(kept)]
        samples = range(size) if kept is None else kept
        return [
            Part([samples[row] for row in rows], share=len(rows) / len(samples))
            if self.early
            else Part(kept, rows, share=len(rows) / len(samples))
            for rows in divide(range(len(samples)), self.parts)
        ]

    def as_event(self) -> dict[str, Any]:
        return dict(recompute=self.blocks, parts=self.parts, early=self.early)

    def describe(self) -> str:
        names = list(self.blocks)
        shown = ', '.join(names[:3]) + (f' and {len(names) - 3} more' if len(names) > 3 else '')
        if self.parts > 1:
            return f'split into {self.parts} parts' + (
                f', with {shown} recomputed' if names else ''
            )
        if not names:
            return 'the stock step'
        if self.is_bit_exact:
            return f'{shown} recomputed in backward, which gives the same weights'
        return (
            f'{shown} recomputed in backward, a few images at a time, which gives the same '
            'weights up to rounding'
        )


def plans_for(ladder: Sequence[Blocks], size: int) -> list[Plan]:
    """A plan's index is its level. The fewest parts come first, as they change the least."""
    plans = [Plan(), *map(Plan, ladder)]
    if size > 1:
        counts = sorted({base << power for base in (2, 3) for power in range(size.bit_length())})
        deepest = plans[-1].blocks
        plans += [Plan(deepest, parts) for parts in counts if parts < size]
        plans += [Plan(deepest, size), Plan(deepest, size, early=True)]
    return plans


def first_levels(known: int, is_due: bool) -> list[int]:
    """To see whether memory has come back, try the stock plan, then the next lighter one."""
    return sorted({0, max(known - 1, 0), known}) if is_due else [known]


def next_level(plans: Sequence[Plan], level: int, freed: int | None) -> int | None:
    """What to try after `level` failed. `freed`: the bytes of garbage, if it was just collected."""
    is_last = level + 1 == len(plans)
    # The fault may have passed, which is worth a try before giving up exactness.
    if freed is not None and (freed or is_last or not plans[level + 1].is_bit_exact):
        return level
    return None if is_last else level + 1
