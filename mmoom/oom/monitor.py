"""Watch an attempt for failed allocations, and for blocks that can't be recomputed."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Callable, Collection, ContextManager, Iterator

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.budget import Budget
from mmoom.oom.messages import stop_in_update
from mmoom.oom.place import describe_place
from mmoom.oom.rescues.host_calls import HostCalls
from mmoom.oom.rescues.recompute import Recomputer, UnfitBlock
from mmoom.step.context import RunContext
from mmoom.step.monitor import Check, Monitor
from mmoom.step.recipe import Fault, Outcome, Status


def needs_another_plan(outcome: Outcome) -> bool:
    return outcome.status in (Status.OUT_OF_MEMORY, Status.INEXACT)


@dataclass
class OOMMonitor(Monitor):
    context: RunContext
    budget: Budget
    recomputer: Recomputer
    host_calls: HostCalls
    make_room_for_update: Callable[[], ContextManager[None]]
    forbidden_traces: Collection[str]
    update_has_begun: bool = False

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        try:
            with self.budget.enforced(), self.host_calls.applied():
                yield
        except Exception as error:
            if self.update_has_begun and is_out_of_memory(error):
                raise stop_in_update(self.context, error) from error
            raise

    def after_backward(self) -> Check:
        """The second run of a block may give another result, or change the model once more."""
        second_runs = self.recomputer.second_runs

        def judge(differed: list[float]) -> Fault | None:
            if self.forbidden_traces:
                return Fault(Status.INEXACT, 'traces', list(self.forbidden_traces))
            if names := [name for name, _ in compress(second_runs, differed)]:
                return Fault(
                    Status.INEXACT, 'block', names, f'{names[0]} ran differently the second time'
                )
            return None

        return Check([differs for _, differs in second_runs], judge)

    def on_error(self, error: Exception) -> Fault | None:
        if isinstance(error, UnfitBlock):
            where = 'chunks' if error.only_chunked else 'block'
            return Fault(Status.INEXACT, where, [error.name], str(error))
        if not is_out_of_memory(error):
            return None
        place, can_move = None, False
        with self.context.journal.optional('find where memory ran out'):
            place, can_move = (
                describe_place(error, self.context.model),
                self.host_calls.learn(error),
            )
        return Fault(
            Status.OUT_OF_MEMORY, 'call' if can_move else 'exception', [place] if place else []
        )

    def around_update(self) -> ContextManager[None]:
        self.update_has_begun = True
        return self.make_room_for_update()
