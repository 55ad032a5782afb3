"""A monitor watches one attempt for a fault. All monitors' checks share one host sync."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import islice
from typing import Any, Callable, ContextManager, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.rollback.optimizers import Updater
from mmoom.step.recipe import Fault, Loss
from mmoom.utils.tensors import summed


class Monitor:
    """Watches one attempt on one rank. It only reports: the ranks agree on the outcome later."""

    def around_passes(self) -> ContextManager[Any]:
        """It also surrounds the update."""
        return nullcontext()

    def after_forward(self, losses: Sequence[Loss]) -> Check | None:
        return None

    def before_update(self, updater: Updater) -> Check | None:
        """Only with several optimizers. `after_backward` then comes at the end of the step."""
        return None

    def after_backward(self) -> Check | None:
        return None

    def on_error(self, error: Exception) -> Fault | None:
        """An exception that no monitor explains reaches the user."""
        return None

    def around_update(self) -> ContextManager[Any]:
        return nullcontext()


class Check(NamedTuple):
    """Scalars that are still on the device, and a function that judges their values.

    after: checks that are judged first. Several checks can share one, and it is read only once.
    """

    scalars: Sequence[Tensor]
    judge: Callable[[list[float]], Fault | None]
    after: Sequence[Check] = ()


def summing(
    parts: Iterable[tuple[Mapping[str, Any], float]], device: torch.device, sums: dict[str, float]
) -> Check:
    """It adds each part's named values, times that part's weight, to `sums`."""
    named = [(name, value, weight) for values, weight in parts for name, value in values.items()]

    def add(values: list[float]) -> None:
        for (name, _, weight), value in zip(named, values):
            sums[name] = sums.get(name, 0.0) + weight * value

    return Check([summed(value, device) for _, value, _ in named], add)


def run_checks(checks: Sequence[Check]) -> Fault | None:
    """Read all their scalars with one host sync. A healthy step has no other syncs of ours."""
    distinct = {id(one): one for check in checks for one in (*check.after, check)}.values()
    scalars = [scalar for check in distinct for scalar in check.scalars]
    values = iter(torch.stack(scalars).tolist() if scalars else ())
    return worst_of([check.judge(list(islice(values, len(check.scalars)))) for check in distinct])


def worst_of(faults: Sequence[Fault | None]) -> Fault | None:
    return max(filter(None, faults), key=lambda fault: fault.status, default=None)
