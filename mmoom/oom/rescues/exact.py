"""Apply the exact part of a plan: offloading and recomputing."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

from torch import nn

from mmoom.oom.plan import Plan
from mmoom.oom.rescues.offload import Offloader
from mmoom.oom.rescues.recompute import Recomputer


class ExactRescues:
    def __init__(self, model: nn.Module) -> None:
        self.offloader = Offloader(model)
        self.recomputer = Recomputer(model, self.offloader.save)

    @contextmanager
    def applied(self, plan: Plan, *read_state: Callable[[], Any]) -> Iterator[None]:
        """`read_state` is as for `Recomputer.applied`."""
        with ExitStack() as stack:
            if plan.on_device is not None:
                stack.enter_context(self.offloader.applied(plan.on_device))
            if plan.recompute:
                stack.enter_context(self.recomputer.applied(plan.recompute, *read_state))
            yield
