"""Stop a run whose GradScaler drops every update."""

from __future__ import annotations

import logging

from mmoom.step.context import RunContext
from mmoom.step.recipe import Outcome, Status


class ScalerWatch:
    """A scaler drops some updates to find its scale. Only drops that don't lower it count."""

    def __init__(self, context: RunContext, max_consecutive: int) -> None:
        self._context = context
        self._max_consecutive = max_consecutive
        self._scales: list[float] = []
        self._window = self._dropped_batches = self._dropped_updates = 0

    def before_overflow(self) -> None:
        self._scales = [one.get_scale() for one in self._context.scalers]

    def after(self, outcome: Outcome) -> None:
        """Call it for each committed attempt."""
        self._window += 1
        if not outcome.updated:
            return
        window, self._window = self._window, 0
        if outcome.status is not Status.OVERFLOW:
            self._dropped_batches = self._dropped_updates = 0
            return
        scales = [one.get_scale() for one in self._context.scalers]
        journal, scale = self._context.journal, min(scales)
        message = f'GradScaler dropped the update at iteration {journal.iteration}.'
        journal.record('non_finite', 'overflow', message, logging.DEBUG, scale=scale)
        if any(1 < now < before for now, before in zip(scales, self._scales)):
            return
        self._dropped_batches += window
        self._dropped_updates += 1
        if self._dropped_updates > 1 and self._dropped_batches >= self._max_consecutive:
            raise self._context.stop(
                'non_finite',
                f'Training stopped, since GradScaler dropped {self._dropped_batches} batches in a '
                f'row: the gradients overflow at a loss scale of {scale:g}. Use '
                "loss_scale='dynamic', bfloat16 or fp32.",
                where='gradients',
                cause='overflow',
            )
