"""What the log says about running out of memory in training."""

from __future__ import annotations

import logging
import math
from typing import Any, NamedTuple, Sequence

from mmoom.batch.base import Part
from mmoom.batch.samples import Sample, as_event
from mmoom.errors import TrainingStopped
from mmoom.oom.explain import explain_out_of_memory
from mmoom.oom.plan import Plan
from mmoom.oom.rescues.host_calls import HostRun
from mmoom.step.context import RunContext
from mmoom.step.recipe import Outcome, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.text import listed
from mmoom.utils.torch_private import BatchNorm
from mmoom.utils.units import format_bytes


class Rescue(NamedTuple):
    """A plan that fitted.

    is_whole: it ran on all the samples, in the usual precision, and the step isn't to be skipped.
    garbage: it had just failed, and then fitted after so many bytes were collected.
    growth: as `Measurer.checked_growth`.
    """

    plan: Plan
    is_whole: bool
    garbage: int | None = None
    growth: int | None = None


class OOMMessages:
    """All ranks call each method together, except `over_limit`."""

    def __init__(self, context: RunContext) -> None:
        self.activations: dict[str, int] = {}
        self._context = context
        self._journal = context.journal
        self._has_explained = False
        self._has_split = self._has_rounded = False

    def rescued(self, step: Transaction, rescue: Rescue, failed: Outcome) -> None:
        samples, message, plan = self._samples(step, failed), self._ran_out(failed), rescue.plan
        is_exact = _is_exact(step, rescue)
        if rescue.garbage is None:
            action = plan.action
            how = f'{"" if plan.parts > 1 else "with "}{plan.describe(is_exact)}'
            message += f', and was run again {how}.'
        else:
            action, garbage = 'collect', rescue.garbage
            after = f', after {format_bytes(garbage)} of garbage was collected' if garbage else ''
            message += f', and fitted {"unchanged " * is_exact}on a second try{after}.'
        if is_exact and not self._has_explained and self._context.device.type != 'cpu':
            message += ' On a GPU, rounding can still differ, as it does between two stock runs.'
        if samples:
            heaviest = max(samples, key=lambda sample: (math.prod(sample.size), sample.instances))
            message += f' The heaviest sample was {heaviest.name_and_size}.'
        self._has_rounded |= not plan.is_bit_exact
        if plan.parts > 1 and not self._has_split:
            self._has_split = True
            message += f' {self._what_splitting_changes(rescue.growth)} exact_only=True forbids it.'
        if not self._has_explained:
            self._has_explained = True
            message += self._explanation(failed)
        details = dict(plan=plan.as_data(), exact=is_exact, **_details(failed, samples))
        self._journal.record('oom', action, message, **details)

    def keeps_plan(self, step: Transaction, rescue: Rescue) -> None:
        """A resumed run starts with the plans that it had, and must still say what they change."""
        plan, is_split = rescue.plan, rescue.plan.parts > 1
        if plan.is_bit_exact or (self._has_split if is_split else self._has_rounded):
            return
        is_exact = _is_exact(step, rescue)
        message = (
            f'iteration {self._journal.iteration} kept the plan from before the resume: '
            f'{plan.describe(is_exact)}.' + f' {self._what_splitting_changes(None)}' * is_split
        )
        self._has_rounded, self._has_split = True, self._has_split or is_split
        self._journal.record('oom', plan.action, message, plan=plan.as_data(), exact=is_exact)

    def moved_gradient_copy(self, step: Transaction, failed: Outcome, size: int) -> None:
        message = (
            f"{self._ran_out(failed)}, and fitted on a second try, after mmoom's copy "
            f'of the gradients ({format_bytes(size)}) was moved to the host.'
        )
        details, recipe = _details(failed, self._samples(step, failed)), failed.recipe
        is_exact = (
            not step.traces() and list(recipe.parts) == [Part()] and not recipe.full_precision
        )
        self._journal.record('oom', 'collect', message, exact=is_exact, **details)

    def ran_on_host(self, step: Transaction, runs: Sequence[HostRun], is_whole: bool) -> None:
        """`runs` are this rank's."""
        peers = self._context.peers
        everyones = peers.gather((runs, step.samples() if runs else []))
        runs = [run for ones, _ in everyones for run in ones]
        if not runs:
            return
        samples = [sample for _, ones in everyones for sample in ones]
        ranks = [rank for rank, (ones, _) in enumerate(everyones) if ones]
        drew = any(run.drew_random_numbers for run in runs)
        is_exact = _is_exact(step, Rescue(Plan(), is_whole)) and not drew
        where = f' on rank {listed(list(map(str, ranks)))}' * (peers.size > 1)
        message = (
            f'iteration {self._journal.iteration} ran out of memory in {runs[0].name}{where}, '
            'which needs no gradient, so that call ran on the CPU.'
            + ' That gives the same weights, as far as the CPU rounds alike.' * is_exact
            + ' It drew other random numbers there.' * drew
        )
        if samples:
            crowded = max(samples, key=lambda sample: sample.instances)
            message += f' The most crowded sample was {crowded.name_and_size}.'
        details: dict[str, Any] = dict(
            error=runs[0].error[:1000], samples=as_event(samples), ranks=ranks
        )
        self._journal.record('oom', 'cpu', message, exact=is_exact, **details)

    def over_limit(self, excess: int) -> None:
        self._journal.say(
            f'torch already reserves {format_bytes(excess)} more than memory_limit, and live '
            "tensors keep it from being given back. So the limit can't work as asked. Raise it, "
            'or call torch.cuda.empty_cache() before the model goes to the GPU.',
            logging.WARNING,
        )

    def relaxed(self, step: Transaction, rescue: Rescue) -> None:
        is_exact, plan = _is_exact(step, rescue), rescue.plan
        message = (
            f'iteration {self._journal.iteration} fitted with a lighter plan, so batches of about '
            f'its size now run as: {plan.describe(is_exact)}.'
        )
        self._journal.record(
            'oom', 'relax', message, logging.INFO, plan=plan.as_data(), exact=is_exact
        )

    def skipped(
        self, step: Transaction, kept: Sequence[int], failed: Outcome, fits_alone: bool
    ) -> int:
        """Return how many samples were named."""
        samples = [s for index, s in enumerate(self._samples(step, failed)) if index not in kept]
        names = listed([sample.name_and_size for sample in samples])
        if not kept:
            what = f'was skipped, since no plan fits in memory{self._place(failed)}: {names}'
        elif fits_alone:
            what = (
                f"trained without {names}, which fits in memory alone, but didn't with the others"
            )
        else:
            what = f"trained without {names}, which doesn't fit in memory even alone"
        message = f'iteration {self._journal.iteration} {what}.{_where(failed)}'
        self._journal.record('oom', 'skip', message, exact=False, **_details(failed, samples))
        return len(samples)

    def stop(self, reason: str, failed: Outcome) -> TrainingStopped:
        message = (
            f'Training stopped at iteration {self._journal.iteration}: memory ran out'
            f'{self._place(failed)}, and {reason}.{_where(failed)}{self._explanation(failed)}'
        )
        return self._context.stop('oom', message, **_details(failed, []))

    def _samples(self, step: Transaction, failed: Outcome) -> list[Sample]:
        peers = self._context.peers
        ran_out = any(fault.rank == peers.rank for fault in failed.culprits)
        return [s for ones in peers.gather(step.samples() if ran_out else []) for s in ones]

    def _ran_out(self, failed: Outcome) -> str:
        return f'iteration {self._journal.iteration} ran out of memory{self._place(failed)}'

    def _place(self, failed: Outcome) -> str:
        ranks = listed([str(fault.rank) for fault in failed.culprits])
        return f' on rank {ranks}' if self._context.peers.size > 1 else ''

    def _what_splitting_changes(self, growth: int | None) -> str:
        modules = self._context.model.modules()
        if any(isinstance(module, BatchNorm) and module.training for module in modules):
            change = 'That is not the same update: BatchNorm sees smaller batches.'
        else:
            change = (
                'That may not be the same update: random draws differ, and the loss sees smaller '
                'batches.'
            )
        if growth is None:
            return f"{change} The parts' weights are an estimate, so its scale may differ too."
        return (
            f'{change} In a test, the gradients were a {"sum" if growth else "mean"} over the '
            'samples, and the parts are weighted to match.'
        )

    def _explanation(self, failed: Outcome) -> str:
        context, culprit, text = self._context, failed.culprits[0], ''
        if culprit.rank == context.peers.rank:  # the live figures are on its device
            with self._journal.optional('explain the error'):
                text = '\n' + explain_out_of_memory(
                    culprit.text, context.model, context.optimizer, self.activations
                )
        return context.peers.gather(text)[culprit.rank]


def stop_in_update(context: RunContext, error: Exception) -> TrainingStopped:
    message = (
        "Memory ran out in the optimizer's step or after it. The weights may be half "
        'updated, so the step is not retried and nothing is saved.'
    )
    with context.journal.optional('explain the error'):
        message += '\n' + explain_out_of_memory(str(error), context.model, context.optimizer, {})
    return context.journal.stop('oom', message, error=str(error))


def _where(failed: Outcome) -> str:
    fault = failed.culprits[0]
    if fault.status is not Status.OUT_OF_MEMORY:
        return ''
    return (
        f' Memory ran out in {fault.names[0] if fault.names else "backward, or outside the model"}.'
    )


def _is_exact(step: Transaction, rescue: Rescue) -> bool:
    has_traces = step.has_failed and step.traces()
    return rescue.is_whole and rescue.plan.parts == 1 and not has_traces


def _details(failed: Outcome, samples: Sequence[Sample]) -> dict[str, Any]:
    ranks = [fault.rank for fault in failed.culprits]
    return dict(error=failed.culprits[0].text[:1000], samples=as_event(samples), ranks=ranks)
