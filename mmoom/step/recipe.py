"""What an attempt is asked to do, and how it ended."""

from __future__ import annotations

import enum
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Callable, ContextManager, Mapping, Sequence

from mmoom.step.work import Part


class Until(enum.Enum):
    LOSS = enum.auto()
    BACKWARD = enum.auto()
    UPDATE = enum.auto()


@dataclass(frozen=True)
class Recipe:
    """The default is the stock step. One that ends before the update is always rolled back."""

    parts: Sequence[Part] = (Part(),)
    blocks: Mapping[str, int] = field(default_factory=dict)
    until: Until = Until.UPDATE
    full_precision: bool = False
    accepts_overflow: bool = False
    context: Callable[[], ContextManager[Any]] = nullcontext

    @property
    def is_ours(self) -> bool:
        """The user didn't ask for this pass, so its errors must not reach them."""
        return self.full_precision or self.until is not Until.UPDATE

    @property
    def is_stock(self) -> bool:
        return not (self.is_ours or self.blocks) and list(self.parts) == [Part()]

    def reweighted(self, factor: float) -> Recipe:
        return replace(self, parts=[replace(p, weight=p.weight * factor) for p in self.parts])


class Status(enum.IntEnum):
    """Where ranks differ, the highest decides."""

    HEALTHY = 0
    OVERFLOW = 1  # only the gradients are non-finite, and a GradScaler is in use
    NON_FINITE = 2
    UNFIT_BLOCK = 3
    OUT_OF_MEMORY = 4
    ERROR = 5


@dataclass(frozen=True)
class Fault:
    """One rank's trouble, as plain data: an exception would keep its frames' tensors alive.

    where: 'loss', 'gradients', 'buffers' or 'exception'. For an unfit block, 'block' or 'chunks'.
    names: the loss terms, the buffers or the block.
    part: the index of the pass that failed.
    """

    status: Status
    rank: int
    where: str = 'exception'
    text: str = ''
    names: Sequence[str] = ()
    part: int = 0


@dataclass
class Outcome:
    """All ranks have the same `status`, `faults`, `done` and `updated`.

    done: the attempt stands. Otherwise it was rolled back.
    updated: the optimizer was asked to step.
    """

    recipe: Recipe
    status: Status = Status.HEALTHY
    faults: list[Fault] = field(default_factory=list)
    done: bool = False
    updated: bool = False
    used_autocast: bool = False
    loss: float | None = None
    outputs: Any = None

    @property
    def needs_another_plan(self) -> bool:
        return self.status in (Status.OUT_OF_MEMORY, Status.UNFIT_BLOCK)

    @property
    def culprits(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.status is self.status]
