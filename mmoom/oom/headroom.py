"""Say early in a run how much memory a step takes, and how large a batch could be."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from mmoom.batch.base import Batch
from mmoom.events.journal import Journal
from mmoom.memory.budget import Budget
from mmoom.utils.units import format_bytes

# By then the optimizer has its state, and cuDNN has tried its algorithms.
_MEASURED_STEP = 3
_USABLE = 0.9  # the rest is left for fragmentation


@dataclass
class Headroom:
    budget: Budget
    journal: Journal
    suggests_fit: bool
    _steps: int = 0
    _resting: int = 0

    def before_step(self) -> None:
        if self._steps < _MEASURED_STEP:
            with self.journal.optional('measure the headroom'):
                self._resting = self.budget.begin_measuring()

    def after_step(self, batch: Batch) -> None:
        self._steps += 1
        if self._steps != _MEASURED_STEP or not batch.is_understood:
            return
        with self.journal.optional('measure the headroom'):
            batch_size, peak, capacity = batch.size, self.budget.peak(), self.budget.capacity()
            per_sample = max(peak - self._resting, 1) / batch_size
            largest = max(batch_size, int((capacity * _USABLE - self._resting) / per_sample))
            advice = '; `mmoom fit` measures it' if self.suggests_fit else ''
            self.journal.record(
                'headroom',
                'advise',
                f'a step with {batch_size} samples peaks at {format_bytes(peak)} of '
                f'{format_bytes(capacity)}, which leaves {format_bytes(max(0, capacity - peak))}. '
                f'About {largest} such samples would fit{advice}. The batch size stays as '
                'configured.',
                logging.INFO,
                peak=peak,
                capacity=capacity,
                batch_size=batch_size,
                largest_batch=largest,
            )
