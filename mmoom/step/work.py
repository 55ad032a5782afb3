"""What a framework provides so that its step can be guarded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, Sequence

from mmoom.step.samples import Contents, Sample
from mmoom.utils.variables import Variable

if TYPE_CHECKING:
    from mmoom.step.attempt import Attempt


@dataclass(frozen=True)
class Part:
    """One forward and backward pass. None stands for all the samples.

    source: the samples to preprocess together.
    rows: those of the preprocessed samples to run.
    weight: multiplies the loss. share: the part's fraction of the samples.
    """

    source: Sequence[int] | None = None
    rows: Sequence[int] | None = None
    weight: float = 1.0
    share: float = 1.0
    context: Callable[[], ContextManager[Any]] = nullcontext

    @property
    def samples(self) -> Sequence[int] | None:
        if self.source is None or self.rows is None:
            return self.source or self.rows
        return [self.source[row] for row in self.rows]


class Batch(ABC):
    """A batch as the loader gave it.

    size: how many parts it can be split into, so 1 unless its layout `is_understood`.
    how_to_tell: a sentence for the user on how to make the layout clear.
    """

    data: Any
    size: int
    is_understood: bool
    how_to_tell: str

    @abstractmethod
    def loads(self) -> list[tuple[int, int]]:
        """Each sample's pixels and instances."""

    @abstractmethod
    def samples(self) -> list[Sample]:
        """Names and flaws. It may be slow."""

    @abstractmethod
    def contents(self) -> Contents:
        """Every step asks for it, so it must be fast."""

    @abstractmethod
    def only(self, rows: Sequence[int]) -> Batch:
        """A batch of these samples."""

    @abstractmethod
    def holding(self, data: Any) -> Batch:
        """A batch like this one, with the `data` of another rank's."""

    def class_names(self) -> Sequence[str]:
        """Those of the dataset that it came from, if they are known."""
        return ()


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
