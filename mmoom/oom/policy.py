"""The policy for running out of memory in training: climb the plans, and remember what worked."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Sequence

from mmoom.memory.budget import budget_for
from mmoom.memory.cuda import release_cached_memory
from mmoom.memory.garbage import collect_garbage
from mmoom.oom.headroom import Headroom
from mmoom.oom.hidden_state import warning_of_counts
from mmoom.oom.messages import Freed, OOMMessages
from mmoom.oom.plan import Plan, first_levels, next_level, plans_for
from mmoom.oom.plan_cache import Load, PlanCache
from mmoom.oom.rescues.choose_blocks import Blocks, Unfit, build_ladder, heaviest_modules
from mmoom.oom.rescues.sliced_optimizer import has_room, sliced, steps_by_group
from mmoom.oom.rescues.split import Measurer
from mmoom.step.context import RunContext
from mmoom.step.recipe import Outcome, Recipe, Status
from mmoom.step.skip_limit import SkipLimit
from mmoom.step.transaction import Transaction
from mmoom.utils.units import parse_bytes

_SMALLEST_LIMIT = 2**16


@dataclass(frozen=True)
class OOMOptions:
    memory_limit: str | int | None = None
    exact_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.exact_only, bool):
            raise ValueError(f'exact_only must be True or False, not {self.exact_only!r}.')
        if self.memory_limit is not None and (self.limit or 0) < _SMALLEST_LIMIT:
            raise ValueError(
                f"memory_limit={self.memory_limit!r} is no usable limit. Give a unit, as in '6GiB'."
            )

    @property
    def limit(self) -> int | None:
        if isinstance(self.memory_limit, str):
            return parse_bytes(self.memory_limit)
        return int(self.memory_limit) if isinstance(self.memory_limit, (int, float)) else None


class OOMPolicy:
    """Until memory first runs out it only passes attempts on. Ranks always share one plan."""

    def __init__(self, context: RunContext, options: OOMOptions) -> None:
        context.catches_out_of_memory = True
        context.budget = budget_for(context.device, options.limit, context.resident_tensors)
        context.around_update = self._make_room
        self.counters: Counter[str] = Counter()
        self._context = context
        self._peers = context.peers
        self._exact_only = options.exact_only
        self._headroom = Headroom(context.budget, context.journal)
        self._measurer = Measurer(context)
        self._messages = OOMMessages(context)
        self._skip_limit = SkipLimit(max_consecutive=5, max_share=0.5)
        self._ladder: list[Blocks] | None = None
        self._cache = PlanCache()
        self._unfit = Unfit()
        self._has_run_out = False
        self._optimizer_has_room: bool | None = None
        with context.journal.optional('read memory use'):
            if excess := context.budget.shrink_to_limit():
                self._messages.over_limit(excess)

    def attempt(self, step: Transaction, recipe: Recipe) -> Outcome:
        """The outcome is OUT_OF_MEMORY only if the whole batch is to be skipped."""
        failed = None
        if not self._has_run_out:
            outcome = self._attempt_stock(step, recipe)
            if outcome.status is not Status.OUT_OF_MEMORY:
                self._skip_limit.add(lost=False)
                return outcome
            self._has_run_out, failed = True, outcome
        outcome = self._climb(step, recipe, None, failed)
        if outcome.status is not Status.OUT_OF_MEMORY:
            self._skip_limit.add(lost=False)
        elif not recipe.is_ours:
            return self._leave_out_samples(step, recipe, outcome)
        return outcome

    def summarise(self) -> None:
        if self.counters:
            counts = ', '.join(f'{n} {name.replace("_", " ")}' for name, n in self.counters.items())
            message = f'to stay within memory: {counts}.'
            self._context.journal.record('oom', 'summary', message, logging.INFO, **self.counters)

    def state_dict(self) -> dict[str, Any]:
        return dict(ladder=self._ladder, book=self._cache.rows(), counters=dict(self.counters))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counters = Counter(state['counters'])
        modules = dict(self._context.model.named_modules())
        ladder = state['ladder']
        if ladder is not None and all(name in modules for blocks in ladder for name in blocks):
            self._ladder, self._cache, self._has_run_out = ladder, PlanCache(state['book']), True

    def _attempt_stock(self, step: Transaction, recipe: Recipe) -> Outcome:
        if not self._headroom.is_measuring:
            return step.attempt(recipe)
        self._headroom.before_step()
        outcome = step.attempt(recipe)
        if outcome.done:
            self._headroom.after_step(step.work.batch.size)
        return outcome

    def _climb(
        self, step: Transaction, recipe: Recipe, kept: Sequence[int] | None, failed: Outcome | None
    ) -> Outcome:
        """Try plans until one fits. `failed` is the stock plan's failure, if that was tried."""
        loads = step.work.batch.loads()
        loads = loads if kept is None else [loads[sample] for sample in kept]
        load = Load.of((pixels << recipe.full_precision, count) for pixels, count in loads)
        size = step.work.batch.size if kept is None else len(kept)
        own_need = self._cache.needed(load)
        known, due, negated_size = self._peers.highest(own_need, self._cache.is_due(load), -size)
        size = -negated_size
        plans = self._plans(size)
        known = min(known, len(plans) - 1)
        levels = first_levels(known, bool(due))
        surprise, freed = None, None

        while True:
            level = levels.pop(0)
            outcome, failed = failed or self._run(step, recipe, plans[level], kept), None
            if not outcome.needs_another_plan:
                break
            if outcome.status is Status.UNFIT_BLOCK:
                self._forget_ladder(outcome)
                return self._climb(step, recipe, kept, None)
            if levels:
                continue
            surprise = outcome
            if self._ladder is None:
                self._build_ladder(step, size)
                plans = self._plans(size)
            just_freed = None
            if freed is None:
                freed = Freed(
                    *self._peers.highest(collect_garbage().tensor_bytes, step.bytes_moved_to_host)
                )
                just_freed = sum(freed)
            if (following := next_level(plans, level, just_freed)) is None:
                return outcome
            levels.append(following)

        # A pass that raised half-way shows nothing about its peak.
        ran_through = all(fault.where != 'exception' for fault in outcome.faults)
        is_own = surprise and any(fault.rank == self._peers.rank for fault in surprise.culprits)
        if ran_through and self._ladder is not None:
            self._cache.record(load, level if is_own else min(level, own_need))
        if ran_through and surprise:
            self._messages.rescued(step, plans[level], surprise, freed if level == known else None)
        elif ran_through and level < known:
            self._messages.relaxed(plans[level])
        if outcome.done and level:
            self.counters['split_batches' if plans[level].parts > 1 else 'recomputed_batches'] += 1
        return outcome

    def _plans(self, size: int) -> list[Plan]:
        return plans_for(self._ladder or [], 1 if self._exact_only else size)

    def _run(
        self, step: Transaction, recipe: Recipe, plan: Plan, kept: Sequence[int] | None
    ) -> Outcome:
        recipe = replace(recipe, blocks=plan.blocks, parts=plan.split(step.work.batch.size, kept))
        weighed = self._measurer.weigh(step, recipe) if plan.parts > 1 else recipe
        if kept is not None and isinstance(weighed, Recipe):
            weighed = self._measurer.allowing_lone_values(weighed)
        return step.attempt(weighed) if isinstance(weighed, Recipe) else weighed

    def _build_ladder(self, step: Transaction, size: int) -> None:
        with warning_of_counts(self._context.model, self._context.journal):
            profiled = self._measurer.profile(step, size)
        if profiled:
            root, count = profiled
            samples = len(step.work.batch.loads())
            ladder: list[Blocks] = []
            with self._context.journal.optional('plan which blocks to recompute'):
                saved = heaviest_modules(root)
                self._messages.activations = {
                    name: n * samples // count for name, n in saved.items()
                }
                ladder = build_ladder(root, samples, self._unfit)
            self._ladder = self._peers.gather(ladder)[0]

    def _forget_ladder(self, outcome: Outcome) -> None:
        for fault in outcome.culprits:
            unfit = self._unfit.to_chunk if fault.where == 'chunks' else self._unfit.to_recompute
            unfit.update(fault.names)
            self._context.journal.say(f'{fault.text}, so plans leave it out.', logging.DEBUG)
        self._ladder, self._cache = None, PlanCache()

    def _leave_out_samples(self, step: Transaction, recipe: Recipe, failed: Outcome) -> Outcome:
        if self._exact_only:
            raise self._messages.stop('no exact plan fits (exact_only forbids the others)', failed)
        size = step.work.batch.size
        kept = list(range(size))
        if self._peers.size == 1 and size > 1:
            kept = [i for i in kept if self._measurer.fits_alone(step, failed.recipe, i)]
            if not kept and not self._skip_limit.ever_trained:
                raise self._messages.stop('not even one sample fits', failed)
            if len(kept) == size:  # it fitted only because no gradients were held yet
                kept.remove((failed.recipe.parts[failed.culprits[0].part].samples or kept)[0])
        else:  # with several ranks, each would have to run the same number of passes
            kept = []

        self._skip_limit.add(lost=True)
        # A stop saves the weights from before this iteration, so it must not train first.
        if excess := self._skip_limit.excess():
            raise self._messages.stop(f"{excess} had a sample that doesn't fit alone", failed)
        outcome = self._climb(step, recipe, kept, None) if kept else failed
        if outcome.status is Status.OUT_OF_MEMORY:
            kept = []
        self.counters['skipped_samples'] += self._messages.skipped(step, kept, failed)
        return outcome

    def _make_room(self) -> ContextManager[None]:
        optimizer = self._context.optimizer
        can_slice = steps_by_group(optimizer)
        if self._optimizer_has_room is None:  # the first update
            self._optimizer_has_room = not self._has_run_out and (
                not can_slice or has_room(optimizer)
            )
            if not self._optimizer_has_room:  # its kernels are about to be loaded
                release_cached_memory()
        is_roomy = self._optimizer_has_room and not self._has_run_out
        return sliced(optimizer) if can_slice and not is_roomy else nullcontext()
