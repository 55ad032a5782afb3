"""A plan says how to run a batch in less memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict, Sequence

import numpy as np

from mmoom.batch.base import Part
from mmoom.utils.text import listed
from mmoom.utils.units import format_bytes

Blocks = Dict[str, int]  # the modules to recompute, and how many chunks each runs in


@dataclass(frozen=True)
class Plan:
    """Of two plans, the one that saves less memory is the smaller. The default is the stock step.

    early: split before the preprocessor, for when its padding or its copies don't fit.
    depth: the place of its exact part among the model's exact plans, from 1. It is not stored.
    on_device: the bytes of saved tensors that stay on the device. If None, none is offloaded.
    """

    recompute: Blocks = field(default_factory=dict)
    parts: int = 1
    early: bool = False
    depth: int = 0
    on_device: int | None = None

    def __lt__(self, other: Plan) -> bool:
        return self._order() < other._order()

    def _order(self) -> tuple[int, bool, int]:
        return self.parts, self.early, self.depth

    @property
    def is_bit_exact(self) -> bool:
        return self.parts == 1 and all(chunks == 1 for chunks in self.recompute.values())

    @property
    def action(self) -> str:
        """As events and counters name it."""
        return 'split' if self.parts > 1 else 'recompute' if self.on_device is None else 'offload'

    def split(self, size: int, kept: Sequence[int] | None = None) -> list[Part]:
        """`kept` leaves out the other samples of the batch."""
        if self.parts == 1:
            return [Part(kept)]
        samples = range(size) if kept is None else kept
        # The largest parts come first, as they are likeliest to fail.
        parts = np.array_split(range(len(samples)), min(self.parts, len(samples)))
        return [
            Part([samples[row] for row in rows], share=len(rows) / len(samples))
            if self.early
            else Part(kept, rows, share=len(rows) / len(samples))
            for rows in map(np.ndarray.tolist, parts)
        ]

    def as_data(self) -> dict[str, Any]:
        """As events and checkpoints store it."""
        offload = {} if self.on_device is None else dict(on_device=self.on_device)
        return dict(recompute=self.recompute, parts=self.parts, early=self.early, **offload)

    def describe(self, is_exact: bool) -> str:
        means = []
        if self.recompute:
            chunked = ', a few samples at a time' * any(n > 1 for n in self.recompute.values())
            means.append(f'{listed(list(self.recompute), most=3)} recomputed in backward{chunked}')
        if self.on_device is not None:
            kept = f' beyond {format_bytes(self.on_device)}' if self.on_device else ''
            means.append(f'saved activations{kept} offloaded to the host')
        how = ', and '.join(means)
        if self.parts > 1:
            return f'split into {self.parts} parts{f", with {how}" if how else ""}'
        if not how or not is_exact:
            return how or 'the stock step'
        return (
            f'{how}, which gives the same weights{"" if self.is_bit_exact else " up to rounding"}'
        )
