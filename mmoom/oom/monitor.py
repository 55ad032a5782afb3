"""Watch an attempt for failed allocations, and for blocks that can't be recomputed."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Callable, ContextManager, Iterator

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.budget import Budget
from mmoom.oom.messages import stop_in_update
from mmoom.oom.rescues.recompute import Recomputer, UnfitBlock
from mmoom.step.context import RunContext
from mmoom.step.policy import Check, Monitor
from mmoom.step.recipe import Fault, Outcome, Status


def needs_another_plan(outcome: Outcome) -> bool:
    return outcome.status in (Status.OUT_OF_MEMORY, Status.UNFIT_BLOCK)


@dataclass
class OOMMonitor(Monitor):
    context: RunContext
    budget: Budget
    recomputer: Recomputer
    make_room_for_update: Callable[[], ContextManager[None]]
    update_has_begun: bool = False

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        try:
            with self.budget.enforced():
                yield
        except Exception as error:
            if self.update_has_begun and is_out_of_memory(error):
                raise stop_in_update(self.context, error) from error
            raise

    def after_backward(self) -> Check:
        """A block with a random generator of its own gives another result the second time."""
        second_runs = self.recomputer.second_runs

        def judge(differed: list[float]) -> Fault | None:
            for name, _ in compress(second_runs, differed):
                return self.on_error(UnfitBlock(name, 'gave another result the second time'))
            return None

        return Check([differs for _, differs in second_runs], judge)

    def on_error(self, error: Exception) -> Fault | None:
        if isinstance(error, UnfitBlock):
            where = 'chunks' if error.only_chunked else 'block'
            return Fault(Status.UNFIT_BLOCK, where, [error.name], str(error))
        return Fault(Status.OUT_OF_MEMORY) if is_out_of_memory(error) else None

    def around_update(self) -> ContextManager[None]:
        self.update_has_begun = True
        return self.make_room_for_update()
