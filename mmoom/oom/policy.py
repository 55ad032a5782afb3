"""Running out of memory in training: try plans until one fits, and remember which did."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Sequence

from mmoom.errors import TrainingStopped
from mmoom.memory.budget import Budget
from mmoom.memory.cuda import release_cached_memory
from mmoom.memory.garbage import collect_garbage
from mmoom.oom.beyond_chunks import BeyondChunks
from mmoom.oom.exact_plans import ExactPlans
from mmoom.oom.explain import explain_out_of_memory
from mmoom.oom.forecast import Forecast
from mmoom.oom.headroom import Headroom
from mmoom.oom.messages import OOMMessages, Rescue, Shortage
from mmoom.oom.monitor import OOMMonitor, needs_another_plan, samples_behind
from mmoom.oom.plan import Plan
from mmoom.oom.plan_cache import PlanCache
from mmoom.oom.planner import Search
from mmoom.oom.rescues.host_calls import HostCalls
from mmoom.oom.rescues.recompute import ExactRescues
from mmoom.oom.rescues.sliced_optimizer import has_room, sliced
from mmoom.oom.rescues.split import Measurer
from mmoom.oom.rescues.splitter import Splitter
from mmoom.oom.spill import SpillPolicy
from mmoom.oom.stored_plans import as_data, from_data, from_version_1
from mmoom.step.context import RunContext
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Outcome, Recipe, Status
from mmoom.step.skip_limit import SkipLimit
from mmoom.step.transaction import Transaction
from mmoom.utils.text import listed
from mmoom.utils.units import parse_bytes

_SMALLEST_LIMIT = 2**16
_COUNTERS = dict(recompute='recomputed_batches', offload='offloaded_batches', split='split_batches')


@dataclass(frozen=True)
class OOMOptions:
    memory_limit: str | int | None = None
    exact_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.exact_only, bool):
            raise ValueError(f'exact_only must be True or False, not {self.exact_only!r}.')
        if self.memory_limit is not None and (self.limit or 0) < _SMALLEST_LIMIT:
            raise ValueError(
                f"memory_limit={self.memory_limit!r} can't be used. Give a unit, as in '6GiB'."
            )

    @property
    def limit(self) -> int | None:
        if isinstance(self.memory_limit, str):
            return parse_bytes(self.memory_limit)
        return int(self.memory_limit) if isinstance(self.memory_limit, (int, float)) else None


class OOMPolicy(Policy):
    """Until memory first runs out, it only passes attempts on. All ranks use the same plan."""

    key = 'plans'

    def __init__(self, context: RunContext, budget: Budget, exact_only: bool) -> None:
        self._context = context
        self._peers = context.peers
        self._budget = budget
        self._exact_only = exact_only
        self._may_split = not (exact_only or context.has_several_optimizers)  # each part would step
        self.spill = SpillPolicy(context)
        self._headroom = Headroom(budget, context.journal, context.suits_fit)
        self._rescues = ExactRescues(context.model)
        self._host_calls = HostCalls(context.device, budget, exact_only)
        self._measurer = Measurer(context)
        self._splitter = Splitter(context, self._measurer)
        self._messages = OOMMessages(context.journal, context.model, context.peers.size)
        self._skip_limit = SkipLimit(max_consecutive=5, max_share=0.5)
        self._counters: Counter[str] = Counter()
        self._exact = ExactPlans(context, budget, self._rescues.offloader)
        self._forecast = Forecast(context, self._exact, self._rescues.offloader, self._may_split)
        self._has_run_out = self._is_retrying = self._uses_host_calls = self._has_explained = False
        self._has_found_garbage = False
        self._optimizer_has_room: bool | None = None
        with context.journal.optional('read memory use'):
            if excess := budget.shrink_to_limit():
                self._messages.over_limit(excess)

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        """The outcome is OUT_OF_MEMORY only if the whole batch is to be skipped."""
        self._is_retrying = False
        if self._has_run_out:
            outcome = self._search(step, recipe, inner)
        else:
            self._headroom.before_step()
            outcome = inner(recipe)
            if outcome.done:
                self._headroom.after_step(step.work.batch)
                self._forecast.note_stock_step(step.work.batch)
            elif outcome.status is Status.OUT_OF_MEMORY:
                self._has_run_out = True
                outcome = self._search(step, recipe, inner, stock_failure=outcome)
        if outcome.status is not Status.OUT_OF_MEMORY:
            self._skip_limit.add(lost=False)
        elif not recipe.is_internal:
            return self._leave_out_samples(step, recipe, inner, outcome)
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        is_strict = self._exact_only and self._is_retrying and not recipe.is_internal
        forbidden = step.rollback.traces if is_strict else ()
        return OOMMonitor(
            self._context,
            self._budget,
            self._rescues.recomputer,
            self._host_calls,
            self._make_room_for_update,
            forbidden,
            offloads=recipe.packs_saved_tensors and not recipe.is_internal,
        )

    def counters(self) -> dict[str, int]:
        return dict(self._counters)

    def summarise(self) -> None:
        if counters := self.counters():
            counts = ', '.join(f'{n} {name.replace("_", " ")}' for name, n in counters.items())
            message = f'to stay within memory: {counts}.'
            self._context.journal.record('oom', 'summary', message, logging.INFO, **counters)

    def state_dict(self) -> dict[str, Any]:
        plans = as_data(self._exact.plans, self._forecast.cache)
        plans.update(dict(splits_exactly=True) if self._exact.splits_exactly else {})
        return dict(plans, counters=self.counters())

    def load_state_dict(self, state: dict[str, Any], version: int) -> None:
        state = from_version_1(state) if version == 1 else state
        self._counters = Counter(state['counters'])
        modules, exact = dict(self._context.model.named_modules()), state['exact']
        if exact is not None and all(name in modules for blocks in exact for name in blocks):
            self._exact.plans, self._forecast.cache = from_data(state)
            self._has_run_out = True
            self._exact.splits_exactly = state.get('splits_exactly', False)

    def _search(
        self,
        step: Transaction,
        recipe: Recipe,
        inner: Attempter,
        kept: Sequence[int] | None = None,
        stock_failure: Outcome | None = None,
    ) -> Outcome:
        """Try plans until one fits. `kept` leaves out the other samples."""
        search = self._forecast.open(step, recipe, kept)
        while self.spill.choose(search):
            self._host_calls.is_last_resort = search.is_last_exact_try
            outcome = stock_failure or self._run(search.plan, step, recipe, inner, kept)
            stock_failure = None
            if not needs_another_plan(outcome):
                is_whole = kept is None and not recipe.full_precision
                self._record(step, search, outcome, is_whole)
                break
            self._is_retrying = True
            if outcome.status is Status.INEXACT:
                self._stop_at_traces(outcome, search.surprise or outcome)
                self._exact.leave_out_unfit_blocks(outcome)
                self._forecast.cache = PlanCache()
                return self._search(step, recipe, inner, kept, stock_failure=search.surprise)
            self._learn_from(step, search, outcome)
        return outcome

    def _learn_from(self, step: Transaction, search: Search, failed: Outcome) -> None:
        # More parts then give the same update, and are faster than a call on the host.
        is_harmless = (
            search.has_finer_split
            and self._exact.splits_exactly
            and self._splitter.shares_a_normaliser
        )
        if not is_harmless and any(fault.where == 'call' for fault in failed.culprits):
            self._uses_host_calls, search.failed_call = True, failed
            self._host_calls.use_found()  # the same plan may do then
            collect_garbage()
            return
        search.failed.append(search.level)
        self._forecast.note_failure(search, failed)
        if search.level < search.known:  # it was only tested, and was expected to fail
            return
        search.may_go_on |= is_harmless
        # Collecting is slow. If it has never found anything, it can wait while more parts are left.
        if not search.has_collected and (self._has_found_garbage or not is_harmless):
            garbage = collect_garbage().tensor_bytes
            has_lasted = self._forecast.has_lasted(search, failed)
            search.garbage, anyones_has = self._peers.highest(garbage, has_lasted)
            search.may_go_on |= bool(anyones_has)
            search.has_collected = True
            self._has_found_garbage |= search.garbage > 0
        search.surprise = failed
        self._exact.find(step, self._measurer, search.size, search.pixels)
        if search.garbage:  # every pass leaves more, the profile's too
            collect_garbage()
        search.plans = self._forecast.candidates(search.size)
        search.expected = self._forecast.expected_after(failed, search)

    def _record(self, step: Transaction, search: Search, outcome: Outcome, is_whole: bool) -> None:
        """The search's plan fitted. `is_whole`: with all the samples, in the usual precision."""
        plan, runs = search.plan, self._host_calls.runs
        used_host = self._uses_host_calls and self._peers.highest(len(runs))[0]
        has_traces = step.has_failed and step.traces()
        is_exact = (
            is_whole and plan.parts == 1 and outcome.status <= Status.OVERFLOW and not has_traces
        )
        # An attempt that raised an exception didn't reach its peak, so it proves nothing.
        if all(fault.where != 'exception' for fault in outcome.faults):
            self._forecast.remember(search)
            garbage = search.garbage if search.level == search.known else None
            growth, adds_up = self._measurer.checked_growth, self._splitter.shares_a_normaliser
            rescue = Rescue(plan, is_exact, garbage, growth, adds_up)
            # A call that was made ready for the host may have fitted on the device after all.
            if failed := search.surprise or (None if used_host else search.failed_call):
                samples = samples_behind(step, failed)
                explanation = '' if self._has_explained else self._explain(failed)
                self._messages.rescued(rescue, Shortage(failed.culprits, samples, explanation))
            elif search.level < search.known:
                self._messages.relaxed(rescue)
            self._messages.keeps_plan(rescue)
        if outcome.done and search.level:
            self._counters[_COUNTERS[plan.action]] += 1
            self._context.journal.count_step(f'oom/{plan.action}')
        if outcome.done and used_host:
            everyones = self._peers.gather((runs, step.samples() if runs else []))
            by_rank = {rank: ones for rank, (ones, _) in enumerate(everyones) if ones}
            samples = [sample for _, ones in everyones for sample in ones]
            self._messages.ran_on_host(by_rank, samples, is_exact)

    def _explain(self, failed: Outcome) -> str:
        """From the first rank that ran out, since the live figures are on its device."""
        context, culprit, text = self._context, failed.culprits[0], ''
        self._has_explained = True
        if culprit.rank == self._peers.rank:
            with context.journal.optional('explain the error'):
                text = '\n' + explain_out_of_memory(
                    culprit.text, context.model, context.optimizer, self._exact.activations
                )
        return self._peers.gather(text)[culprit.rank]

    def _stop(self, reason: str, failed: Outcome) -> TrainingStopped:
        shortage = Shortage(failed.culprits, explanation=self._explain(failed))
        message = self._messages.why_stopped(reason, shortage)
        return self._context.stop('oom', message, **shortage.details())

    def _stop_at_traces(self, outcome: Outcome, failed: Outcome) -> None:
        if names := [name for one in outcome.faults if one.where == 'traces' for name in one.names]:
            what = f'the failed attempt may have changed {listed(names, most=5)} for good'
            raise self._stop(f'{what} (exact_only forbids going on)', failed)

    def _run(
        self,
        plan: Plan,
        step: Transaction,
        recipe: Recipe,
        inner: Attempter,
        kept: Sequence[int] | None,
    ) -> Outcome:
        parts = plan.split(step.work.batch.size, kept)
        recipe = replace(recipe, parts=parts, packs_saved_tensors=plan.on_device is not None)
        if plan.recompute or plan.on_device is not None:
            checks = [step.rollback.lasting_state] if step.rollback.is_watching else []
            recipe = recipe.within(functools.partial(self._rescues.applied, plan, *checks))
        if plan.on_device == 0 and plan.parts == 1 and plan.is_bit_exact:
            watch = BeyondChunks(self._context.model, self._exact.plans or ())
            recipe = replace(recipe, monitors=(*recipe.monitors, watch))
        if plan.parts > 1 or kept is not None:
            recipe = self._measurer.allowing_single_samples(recipe)
        return inner(recipe) if plan.parts == 1 else self._splitter.run(step, recipe, inner)

    def _leave_out_samples(
        self, step: Transaction, recipe: Recipe, inner: Attempter, failed: Outcome
    ) -> Outcome:
        self._messages.found_no_plan(step.work.batch)
        if self._exact_only:
            raise self._stop('no exact plan fits (exact_only forbids the others)', failed)
        size, kept, all_fit_alone = step.work.batch.size, [], False
        # With several ranks the whole batch is skipped, since all must run the same passes.
        if self._peers.size == 1 and size > 1 and self._may_split:
            kept = [i for i in range(size) if self._measurer.fits_alone(step, failed.recipe, i)]
            if not kept and not self._skip_limit.ever_trained:
                raise self._stop('not even one sample fits', failed)
            if all_fit_alone := len(kept) == size:  # only because no gradients were held yet
                kept.remove((failed.recipe.parts[failed.culprits[0].part].samples or kept)[0])

        self._skip_limit.add(lost=True)
        # A stop saves the weights from before this iteration, so it must not train first.
        if excess := self._skip_limit.excess():
            raise self._stop(f"{excess} didn't fit whole with any plan", failed)
        outcome = self._search(step, recipe, inner, kept) if kept else failed
        if outcome.status is Status.OUT_OF_MEMORY:
            kept = []
        lost = [one for row, one in enumerate(samples_behind(step, failed)) if row not in kept]
        self._counters['skipped_samples'] += len(lost)
        self._messages.left_out(Shortage(failed.culprits, lost), bool(kept), all_fit_alone)
        return outcome

    def _make_room_for_update(self) -> ContextManager[None]:
        optimizer, is_short = self._context.optimizer, self._has_run_out
        if self._optimizer_has_room is None:  # the first update
            self._optimizer_has_room = not is_short and has_room(optimizer)
            if not self._optimizer_has_room:  # its kernels are about to be loaded
                release_cached_memory()
        is_short |= not self._optimizer_has_room
        return sliced(optimizer) if is_short else nullcontext()
