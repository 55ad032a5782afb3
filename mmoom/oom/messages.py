"""What the log says about running out of memory in training. Nothing here asks another rank."""

from __future__ import annotations

import logging
import math
from typing import Any, Mapping, NamedTuple, Sequence

from torch import nn

from mmoom.batch.base import Batch
from mmoom.batch.samples import Sample, as_event
from mmoom.events.journal import Journal
from mmoom.oom.plan import Plan
from mmoom.oom.rescues.host_calls import HostRun
from mmoom.step.recipe import Fault, Status
from mmoom.utils.models import device_of
from mmoom.utils.text import listed
from mmoom.utils.torch_private import BatchNorm
from mmoom.utils.units import format_bytes

IN_THE_UPDATE = (
    "Memory ran out in the optimizer's step or after it. The weights may be half updated, so the "
    'step is not retried and nothing is saved.'
)


class Shortage(NamedTuple):
    """The faults of the ranks that ran out, their samples, and lines on what held the memory."""

    faults: Sequence[Fault]
    samples: Sequence[Sample] = ()
    explanation: str = ''

    def details(self) -> dict[str, Any]:
        ranks = [fault.rank for fault in self.faults]
        return dict(error=self.faults[0].text[:1000], samples=as_event(self.samples), ranks=ranks)

    def where(self) -> str:
        fault = self.faults[0]
        if fault.status is not Status.OUT_OF_MEMORY:
            return ''
        module = fault.names[0] if fault.names else 'backward, or outside the model'
        return f' Memory ran out in {module}.'


class Rescue(NamedTuple):
    """A plan that fitted.

    garbage: it had just failed, and then fitted after so many bytes were collected.
    growth: as `Measurer.checked_growth`.
    adds_up: as `Splitter.shares_a_normaliser`.
    """

    plan: Plan
    is_exact: bool
    garbage: int | None = None
    growth: int | None = None
    adds_up: bool = False


class OOMMessages:
    def __init__(self, journal: Journal, model: nn.Module, ranks: int) -> None:
        self._journal, self._model, self._ranks = journal, model, ranks
        self._has_rescued = self._has_split = self._has_rounded = self._has_named_layout = False

    def rescued(self, rescue: Rescue, shortage: Shortage) -> None:
        plan, is_exact, garbage = rescue.plan, rescue.is_exact, rescue.garbage
        message = self._ran_out(shortage)
        if garbage is None:
            how = f'{"" if plan.parts > 1 else "with "}{plan.describe(is_exact)}'
            message += f', and was run again {how}.'
        else:
            after = f', after {format_bytes(garbage)} of garbage was collected' if garbage else ''
            message += f', and fitted {"unchanged " * is_exact}on a second try{after}.'
        if is_exact and not self._has_rescued and device_of(self._model).type != 'cpu':
            message += ' On a GPU, rounding can still differ, as it does between two stock runs.'
        if shortage.samples:
            heaviest = max(shortage.samples, key=lambda one: (math.prod(one.size), one.instances))
            message += f' The heaviest sample was {heaviest.name_and_size}.'
        if plan.parts > 1 and not self._has_split:
            message += f' {self._what_splitting_changes(rescue)} exact_only=True forbids it.'
        self._has_rescued = True
        self._has_rounded |= not plan.is_bit_exact
        self._has_split |= plan.parts > 1
        action = plan.action if garbage is None else 'collect'
        details: dict[str, Any] = dict(shortage.details(), plan=plan.as_data(), exact=is_exact)
        self._journal.record('oom', action, message + shortage.explanation, **details)

    def keeps_plan(self, rescue: Rescue) -> None:
        """A resumed run starts with the plans that it had, and must still say what they change."""
        plan, is_split = rescue.plan, rescue.plan.parts > 1
        if plan.is_bit_exact or (self._has_split if is_split else self._has_rounded):
            return
        message = (
            f'iteration {self._journal.iteration} kept the plan from before the resume: '
            f'{plan.describe(rescue.is_exact)}.'
        )
        if is_split:
            message += f' {self._what_splitting_changes(rescue)}'
        self._has_rounded, self._has_split = True, self._has_split or is_split
        self._journal.record(
            'oom', plan.action, message, plan=plan.as_data(), exact=rescue.is_exact
        )

    def relaxed(self, rescue: Rescue) -> None:
        plan, is_exact = rescue.plan, rescue.is_exact
        message = (
            f'iteration {self._journal.iteration} fitted with a lighter plan, so batches of about '
            f'its size now run as: {plan.describe(is_exact)}.'
        )
        self._journal.record(
            'oom', 'relax', message, logging.INFO, plan=plan.as_data(), exact=is_exact
        )

    def moved_copy(self, what: str, shortage: Shortage, size: int, is_exact: bool) -> None:
        message = (
            f"{self._ran_out(shortage)}, and fitted on a second try, after mmoom's copy "
            f'of the {what} ({format_bytes(size)}) was moved to the host.'
        )
        self._journal.record('oom', 'collect', message, exact=is_exact, **shortage.details())

    def ran_on_host(
        self, runs: Mapping[int, Sequence[HostRun]], samples: Sequence[Sample], is_exact: bool
    ) -> None:
        """`runs` has those of each rank that had any."""
        first = runs[min(runs)][0]
        drew = any(run.drew_random_numbers for ones in runs.values() for run in ones)
        message = (
            f'iteration {self._journal.iteration} ran out of memory in {first.name}'
            f'{self._on(list(runs))}, which needs no gradient, so that call ran on the CPU.'
        )
        if drew:
            message += ' It drew other random numbers there.'
        elif is_exact:
            message += ' That gives the same weights, as far as the CPU rounds alike.'
        if samples:
            crowded = max(samples, key=lambda sample: sample.instances)
            message += f' The most crowded sample was {crowded.name_and_size}.'
        details: dict[str, Any] = dict(
            error=first.error[:1000], samples=as_event(samples), ranks=list(runs)
        )
        self._journal.record('oom', 'cpu', message, exact=is_exact and not drew, **details)

    def over_limit(self, excess: int) -> None:
        self._journal.say(
            f'torch already reserves {format_bytes(excess)} more than memory_limit, and live '
            "tensors keep it from being given back. So the limit can't work as asked. Raise it, "
            'or call torch.cuda.empty_cache() before the model goes to the GPU.',
            logging.WARNING,
        )

    def found_no_plan(self, batch: Batch) -> None:
        """The batch may be lost only because its layout is unclear."""
        with self._journal.optional("look at a batch's layout"):
            if not self._has_named_layout and not batch.is_understood:
                self._has_named_layout = True
                message = (
                    f"the batch of iteration {self._journal.iteration} can't be split, since its "
                    "layout is unclear: mmoom can't tell which values belong to which sample. "
                    f'{batch.how_to_tell}'
                )
                self._journal.record('data', 'warn', message, cause='layout')

    def left_out(self, shortage: Shortage, has_trained: bool, fits_alone: bool) -> None:
        """`has_trained`: on the batch's other samples."""
        names = listed([sample.name_and_size for sample in shortage.samples])
        if not has_trained:
            what = f'was skipped, since no plan fits in memory{self._place(shortage)}: {names}'
        elif fits_alone:
            what = (
                f"trained without {names}, which fits in memory alone, but didn't with the others"
            )
        else:
            what = f"trained without {names}, which doesn't fit in memory even alone"
        message = f'iteration {self._journal.iteration} {what}.{shortage.where()}'
        self._journal.record('oom', 'skip', message, exact=False, **shortage.details())

    def why_stopped(self, reason: str, shortage: Shortage) -> str:
        return (
            f'Training stopped at iteration {self._journal.iteration}: memory ran out'
            f'{self._place(shortage)}, and {reason}.{shortage.where()}{shortage.explanation}'
        )

    def _ran_out(self, shortage: Shortage) -> str:
        return f'iteration {self._journal.iteration} ran out of memory{self._place(shortage)}'

    def _place(self, shortage: Shortage) -> str:
        return self._on([fault.rank for fault in shortage.faults])

    def _on(self, ranks: Sequence[int]) -> str:
        return f' on rank {listed(list(map(str, ranks)))}' if self._ranks > 1 else ''

    def _what_splitting_changes(self, rescue: Rescue) -> str:
        if any(isinstance(one, BatchNorm) and one.training for one in self._model.modules()):
            change = 'That is not the same update: BatchNorm sees smaller batches.'
        else:
            change = (
                'That may not be the same update: random draws differ, and the loss sees smaller '
                'batches.'
            )
        if rescue.adds_up:
            return (
                f"{change} In a test, the samples' losses added up to the batch's, and the parts "
                "share the whole batch's avg_factor."
            )
        if (growth := rescue.growth) is None:
            return f"{change} The parts' weights are an estimate, so its scale may differ too."
        return (
            f'{change} In a test, the gradients were a {"sum" if growth else "mean"} over the '
            'samples, and the parts are weighted to match.'
        )
