"""A monitor watches one attempt for a fault. All monitors' checks share one host sync."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any, Callable, ContextManager, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.step.recipe import Fault, Loss

NOTHING: ContextManager[None] = nullcontext()


class Monitor:
    """Watches one attempt on one rank. It only reports: the ranks agree on the outcome later."""

    def around_passes(self) -> ContextManager[Any]:
        """It also surrounds the update."""
        return NOTHING

    def after_forward(self, losses: Sequence[Loss]) -> Check | None:
        return None

    def after_backward(self) -> Check | None:
        return None

    def on_error(self, error: Exception) -> Fault | None:
        """An exception that no monitor explains reaches the user."""
        return None

    def around_update(self) -> ContextManager[Any]:
        return NOTHING


def enter_all(stack: ExitStack, contexts: Iterable[ContextManager[Any]]) -> None:
    """Most monitors surround nothing, and entering that would still take time in every step."""
    for context in contexts:
        if type(context) is not nullcontext:
            stack.enter_context(context)


def nested(contexts: Sequence[ContextManager[Any]]) -> ContextManager[Any]:
    """One context for them all. Most often there is nothing to enter."""
    return NOTHING if all(type(one) is nullcontext for one in contexts) else _entered(contexts)


@contextmanager
def _entered(contexts: Iterable[ContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        enter_all(stack, contexts)
        yield


class Check(NamedTuple):
    """Scalars that are still on the device, and a function that judges their values.

    after: a check that is judged first. Several checks can share it, and it is read only once.
    """

    scalars: Sequence[Tensor]
    judge: Callable[[list[float]], Fault | None]
    after: Check | None = None


def run_checks(checks: Sequence[Check]) -> Fault | None:
    """Read all their scalars with one host sync. A healthy step has no other syncs of ours."""
    distinct = {id(one): one for check in checks for one in (check.after, check) if one}.values()
    scalars = [scalar for check in distinct for scalar in check.scalars]
    values = iter(torch.stack(scalars).tolist() if scalars else ())
    return worst_of([check.judge(list(islice(values, len(check.scalars)))) for check in distinct])


def worst_of(faults: Sequence[Fault | None]) -> Fault | None:
    return max(filter(None, faults), key=lambda fault: fault.status, default=None)
