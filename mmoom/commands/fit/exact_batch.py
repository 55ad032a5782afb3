"""The largest batch that AutoBatchHook trains with the same weights, and what that costs."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

from torch import nn

from mmoom.commands.fit.trial import Trials
from mmoom.memory.allocation_errors import if_it_fits
from mmoom.memory.host_copies import is_apart_from_host
from mmoom.oom.plan import Plan
from mmoom.oom.profile import Profiler
from mmoom.oom.rescues.choose_blocks import Unfit, choose_exact_plans
from mmoom.oom.rescues.recompute import ExactRescues, UnfitBlock
from mmoom.utils.models import device_of


class ExactBatch(NamedTuple):
    """`slowdown` is the time per sample, over that of the largest batch without the hook."""

    largest: int
    plan: Plan
    slowdown: float


Search = Callable[[Callable[[], ContextManager[Any]]], int]


def largest_exact(
    model: nn.Module, trials: Trials, samples: list[Any], search: Search, stock_largest: int
) -> ExactBatch | None:
    """`search` finds the largest batch that fits inside a context. None if no plan helps."""
    profiler = Profiler(model, len(samples))
    if if_it_fits(lambda: trials.forward(samples, profiler.recording)) is None:
        return None
    stock_seconds, unfit = trials.seconds[stock_largest] / stock_largest, Unfit()
    offload_scale = 1.0 if is_apart_from_host(device_of(model)) else None
    while plans := [
        p for p in choose_exact_plans(profiler.root, 1, unfit, offload_scale) if p.is_bit_exact
    ]:
        plan = Plan(on_device=0) if offload_scale else plans[-1]
        try:
            largest = search(functools.partial(_applied, plan, ExactRescues(model)))
        except UnfitBlock as error:
            unfit.to_recompute.add(error.name)
            continue
        if largest <= stock_largest:
            return None
        return ExactBatch(largest, plan, trials.seconds[largest] / largest / stock_seconds)
    return None


@contextmanager
def _applied(plan: Plan, rescues: ExactRescues) -> Iterator[None]:
    with rescues.applied(plan):
        yield
        for name, differed in rescues.recomputer.second_runs:
            if differed:
                raise UnfitBlock(name, 'ran differently the second time')
