"""A batch of any framework, and the parts in which it may run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Sequence

from mmoom.batch.samples import Contents, Sample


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

    def forget(self) -> None:  # noqa: B027
        """Drop whatever the passes so far have left."""

    def class_names(self) -> Sequence[str]:
        """Those of the dataset that it came from, if they are known."""
        return ()
