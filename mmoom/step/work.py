"""What a framework provides so that its step can be guarded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from mmoom.batch.base import Batch, Part
from mmoom.rollback.variables import Variable

if TYPE_CHECKING:
    from mmoom.step.attempt import Attempt


class Work(ABC):
    """One batch, and how its framework trains on it.

    closes_window: the optimizer steps after this batch, which ends an accumulation window.
    resizers: objects whose attributes hold a random draw for the next batch.
    helpers: objects that are known to change their state, though maybe not in the first step.
    may_be_compiled: torch.compile may be tracing the code that calls the attempt's methods.
    """

    batch: Batch
    closes_window: bool
    resizers: Sequence[Any] = ()
    helpers: Sequence[Any] = ()
    may_be_compiled = True

    @abstractmethod
    def run(self, part: Part, attempt: Attempt) -> Any:
        """Forward, backward and, if the window closes, the update. Return the step's outputs."""

    def variables(self) -> Iterable[Variable]:
        """What the step uses beside the model."""
        return ()

    def updaters(self) -> list[Any]:
        """What an update may change, beside the optimizer and the scaler."""
        return []

    @abstractmethod
    def forget(self) -> None:
        """The passes so far were rolled back."""

    @abstractmethod
    def update(self, is_healthy: bool) -> None:
        """Apply and clear the gradients that earlier batches left."""

    @abstractmethod
    def skip(self) -> Any:
        """Count the batch as passed, and return outputs for it."""
