"""How a policy watches an attempt."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import islice
from typing import Any, Callable, ContextManager, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.step.recipe import Fault, Loss


class Check(NamedTuple):
    """Scalars that are still on the device, and a function that judges their values."""

    scalars: Sequence[Tensor]
    judge: Callable[[list[float]], Fault | None]


class Monitor:
    """Watches one attempt on one rank. It only reports: the ranks agree on the outcome later."""

    def around_passes(self) -> ContextManager[Any]:
        """It also surrounds the update."""
        return nullcontext()

    def after_forward(self, losses: Sequence[Loss]) -> Check | None:
        return None

    def after_backward(self) -> Check | None:
        return None

    def on_error(self, error: Exception) -> Fault | None:
        """An exception that no monitor explains reaches the user."""
        return None

    def around_update(self) -> ContextManager[Any]:
        return nullcontext()


def run_checks(checks: Sequence[Check]) -> Fault | None:
    """Read all their scalars with one host sync. A healthy step has no other syncs of ours."""
    scalars = [scalar for check in checks for scalar in check.scalars]
    values = iter(torch.stack(scalars).tolist() if scalars else ())
    return worst_of(check.judge(list(islice(values, len(check.scalars)))) for check in checks)


def worst_of(faults: Iterable[Fault | None]) -> Fault | None:
    return max(filter(None, faults), key=lambda fault: fault.status, default=None)
