"""What a framework provides so that its step can be guarded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ContextManager

from mmoom.batch.base import Batch, Part
from mmoom.rollback.step_state import Beside
from mmoom.step.attempt import Attempt


class Work(ABC):
    """One batch, and how its framework trains on it.

    closes_window: the optimizer steps after this batch, which ends an accumulation window.
    updates_later: the trainer makes the update itself, after the step. If one is due, the step
        leaves a `pending_update` to surround it with.
    """

    batch: Batch
    closes_window: bool
    beside: Beside
    updates_later = False
    pending_update: ContextManager[None] | None = None

    @abstractmethod
    def run(self, part: Part, attempt: Attempt) -> Any:
        """Forward, backward and, if the window closes, the update. Return the step's outputs."""

    def updaters(self) -> list[Any]:
        """What an update may change, beside the optimizer and the scaler."""
        return []

    @abstractmethod
    def forget(self) -> None:
        """The passes so far were rolled back."""

    @abstractmethod
    def update(self, is_healthy: bool) -> None:
        """Apply and clear the gradients that earlier batches left."""

    def skip(self) -> Any:  # noqa: B027
        """Count the batch as passed, and return outputs for it."""
