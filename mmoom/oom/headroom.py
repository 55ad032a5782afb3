"""Say early in a run how much memory a step takes, and how large a batch could be."""

from __future__ import annotations

import logging

from mmoom.journal import Journal
from mmoom.memory.budget import Budget
from mmoom.step.work import Batch
from mmoom.utils.units import format_bytes

# By then the optimizer has its state, and cuDNN has tried its algorithms.
_MEASURED_STEP = 3
_FRAGMENTATION = 0.9


def largest_batch(batch_size: int, resting: int, peak: int, capacity: int) -> int:
    per_sample = max(peak - resting, 1) / batch_size
    return max(batch_size, int((capacity * _FRAGMENTATION - resting) / per_sample))


class Headroom:
    def __init__(self, budget: Budget, journal: Journal) -> None:
        self._budget = budget
        self._journal = journal
        self._steps = 0
        self._resting = 0

    def before_step(self) -> None:
        if self._steps >= _MEASURED_STEP:
            return
        with self._journal.optional('measure the headroom'):
            self._resting = self._budget.begin_measuring()

    def after_step(self, batch: Batch) -> None:
        self._steps += 1
        if self._steps != _MEASURED_STEP:
            return
        with self._journal.optional('measure the headroom'):
            batch_size, peak, capacity = batch.size, self._budget.peak(), self._budget.capacity()
            largest = largest_batch(batch_size, self._resting, peak, capacity)
            self._journal.record(
                'headroom',
                'advise',
                f'a step with {batch_size} samples peaks at {format_bytes(peak)} of '
                f'{format_bytes(capacity)}, which leaves {format_bytes(max(0, capacity - peak))}. '
                f'About {largest} such samples would fit; `mmoom fit` measures it. The batch size '
                'stays as configured.',
                logging.INFO,
                peak=peak,
                capacity=capacity,
                batch_size=batch_size,
                largest_batch=largest,
            )
