"""Watch an attempt for failed allocations, and for blocks that can't be recomputed."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Callable, Collection, ContextManager, Iterator

from mmoom.batch.samples import Sample
from mmoom.diagnose.allocator import reading_in
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.budget import Budget
from mmoom.oom.explain import explain_out_of_memory
from mmoom.oom.messages import IN_THE_UPDATE
from mmoom.oom.place import describe_place
from mmoom.oom.rescues.host_calls import HostCalls
from mmoom.oom.rescues.recompute import Recomputer, UnfitBlock
from mmoom.step.context import RunContext
from mmoom.step.monitor import Check, Monitor
from mmoom.step.recipe import Fault, Outcome, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.autograd import refuses_saved_tensor_hooks


def needs_another_plan(outcome: Outcome) -> bool:
    return outcome.status in (Status.OUT_OF_MEMORY, Status.INEXACT)


def samples_behind(step: Transaction, failed: Outcome) -> list[Sample]:
    """Those of each rank that ran out of memory. All ranks ask together."""
    peers = step.context.peers
    ran_out = any(fault.rank == peers.rank for fault in failed.culprits)
    return [one for ones in peers.gather(step.samples() if ran_out else []) for one in ones]


@dataclass
class OOMMonitor(Monitor):
    context: RunContext
    budget: Budget
    recomputer: Recomputer
    host_calls: HostCalls
    make_room_for_update: Callable[[], ContextManager[None]]
    forbidden_traces: Collection[str]
    offloads: bool
    update_has_begun: bool = False

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        try:
            with self.budget.enforced(), self.host_calls.applied():
                yield
        except Exception as error:
            if not (self.update_has_begun and is_out_of_memory(error)):
                raise
            context, message = self.context, IN_THE_UPDATE
            with context.journal.optional('explain the error'):
                message += '\n' + explain_out_of_memory(
                    str(error), context.model, context.optimizer, {}
                )
            raise context.journal.stop('oom', message, error=str(error)) from error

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
        if self.offloads and refuses_saved_tensor_hooks(error):  # so this plan can't make room
            return Fault(
                Status.OUT_OF_MEMORY, text='Offloading failed, as the step uses torch.func.'
            )
        if not is_out_of_memory(error):
            return None
        fault = Fault(Status.OUT_OF_MEMORY)
        with self.context.journal.optional('find where memory ran out'):
            place, reading = describe_place(error, self.context.model), reading_in(str(error))
            where = 'call' if self.host_calls.learn(error, reading) else 'exception'
            fault = Fault(Status.OUT_OF_MEMORY, where, [place] if place else [], reading=reading)
        return fault

    def around_update(self) -> ContextManager[None]:
        self.update_has_begun = not self.context.has_several_optimizers  # theirs can be undone
        return self.make_room_for_update()
