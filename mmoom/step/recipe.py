"""What an attempt is asked to do, and how it ended."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import Any, Callable, ContextManager, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.batch.base import Part
from mmoom.diagnose.allocator import Reading

_WHOLE = (Part(),)


class Until(enum.Enum):
    LOSS = enum.auto()
    BACKWARD = enum.auto()
    UPDATE = enum.auto()


class Status(enum.IntEnum):
    """One closed list, since the ranks vote on it. Where they differ, the highest wins."""

    HEALTHY = 0
    OVERFLOW = 1  # only the gradients are non-finite, and a GradScaler is in use
    SPIKE = 2  # finite, but far from normal
    NON_FINITE = 3
    INEXACT = 4  # the way in which the step was retried would change its result
    OUT_OF_MEMORY = 5
    BAD_DATA = 6  # the batch can't be trained on as it is
    ERROR = 7


@dataclass(frozen=True)
class Recipe:
    """The default is the stock step. A recipe that ends before the update is always rolled back.

    tolerated: the worst status with which the attempt is still committed.
    contexts: each is entered around the passes.
    monitors: each a `Monitor` of this recipe's attempts, beside the policies' own.
    packs_saved_tensors: its contexts have hooks that take all that forward saves for backward.
    """

    parts: Sequence[Part] = _WHOLE
    until: Until = Until.UPDATE
    full_precision: bool = False
    tolerated: Status = Status.HEALTHY
    contexts: tuple[Callable[[], ContextManager[Any]], ...] = ()
    monitors: tuple[Any, ...] = ()
    packs_saved_tensors: bool = False

    @property
    def is_internal(self) -> bool:
        """The user didn't ask for this attempt, so its errors must not reach them."""
        return self.full_precision or self.until is not Until.UPDATE

    @property
    def is_stock(self) -> bool:
        return not (self.is_internal or self.contexts) and tuple(self.parts) == _WHOLE

    def within(self, context: Callable[[], ContextManager[Any]]) -> Recipe:
        return replace(self, contexts=(*self.contexts, context))

    def without_gradients(self, parts: Sequence[Part]) -> Recipe:
        return replace(self, parts=parts, until=Until.LOSS).within(torch.no_grad)


class Loss(NamedTuple):
    """What one pass gave to backward, the named values that it logs, and its part's weight."""

    total: Tensor
    terms: Mapping[str, Any]
    weight: float

    @property
    def summands(self) -> dict[str, Tensor]:
        """A model also logs accuracies, and may log plain numbers."""
        named = ((str(name), value) for name, value in self.terms.items())
        return {name: one for name, one in named if 'loss' in name and isinstance(one, Tensor)}


class Fault(NamedTuple):
    """What went wrong on one rank, as plain data. An exception would keep its tensors alive.

    where: 'loss', 'gradients', 'buffers' or 'exception'. If inexact: 'block', 'chunks', 'traces',
        or what a split has assumed wrongly. Out of memory in a 'call', that call can be tried on
        the host. For a spike, its measure.
    names: the loss terms, the buffers, the blocks, the traces, or the module that ran out.
    reading: the figures that a failed allocation's error gave.
    rank, part: the process, and the index of the pass that failed. The attempt fills them in.
    """

    status: Status
    where: str = 'exception'
    names: Sequence[str] = ()
    text: str = ''
    rank: int = 0
    part: int = 0
    reading: Reading | None = None


@dataclass
class Outcome:
    """All ranks have the same `status`, `faults`, `done` and `updated`.

    done: the attempt was committed. Otherwise it was rolled back.
    updated: the optimizer was asked to step.
    terms: the parts of the `loss`, for a recipe that ends there.
    bad_rows: with BAD_DATA, this rank's samples that are shown to be at fault, and their flaws.
    blamed_rank: the rank that caused the faults, if a policy has found that out.
    """

    recipe: Recipe
    status: Status = Status.HEALTHY
    faults: list[Fault] = field(default_factory=list)
    done: bool = False
    updated: bool = False
    loss: float | None = None
    terms: dict[str, float] = field(default_factory=dict)
    bad_rows: Mapping[int, Sequence[str]] | None = None
    blamed_rank: int | None = None
    outputs: Any = None

    @property
    def culprits(self) -> list[Fault]:
        """The faults that decided the status."""
        return [fault for fault in self.faults if fault.status is self.status]
