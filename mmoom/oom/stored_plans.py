"""Plans as checkpoints store them. docs/events.md describes both versions."""

from __future__ import annotations

from dataclasses import replace
from itertools import repeat
from typing import Any, Sequence

from mmoom.oom.plan import Blocks, Plan
from mmoom.oom.plan_cache import Entry, Load, PlanCache


def as_data(plans: Sequence[Plan] | None, cache: PlanCache) -> dict[str, Any]:
    data: dict[str, Any] = dict(exact=None if plans is None else [one.recompute for one in plans])
    if plans and any(one.on_device is not None for one in plans):
        data['on_device'] = [one.on_device for one in plans]
    data['cache'] = [
        dict(load._asdict(), plan=entry.plan.as_data(), wait=entry.wait, uses=entry.uses)
        for load, entry in cache.entries.items()
    ]
    return data


def from_data(state: dict[str, Any]) -> tuple[list[Plan], PlanCache]:
    allowances = state.get('on_device') or repeat(None)
    plans = [Plan(blocks, on_device=kept) for blocks, kept in zip(state['exact'], allowances)]
    cache, known = PlanCache(), [(one.recompute, one.on_device) for one in (Plan(), *plans)]
    for row in state['cache']:
        plan = Plan(**row['plan'])
        plan = replace(plan, depth=known.index((plan.recompute, plan.on_device)))
        cache.entries[Load(row['pixels'], row['instances'])] = Entry(plan, row['wait'], row['uses'])
    return plans, cache


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored a level for each plan. This order is part of that format: never change it.

    The stock step and the exact plans came first. Then came 2, 3, 4, 6, 8, ... parts with the last
    exact plan, up to one sample a part. The level after that split before the preprocessor, and
    `level_of` gives that plan for any higher count.
    """
    exact: list[Blocks] = [{}, *(state['ladder'] or ())]
    rows = []
    for pixels, instances, level, wait, uses in state['book']:
        doublings, is_odd = divmod(level - len(exact), 2)
        parts = 1 if level < len(exact) else (2 + is_odd) << doublings
        plan = dict(recompute=exact[min(level, len(exact) - 1)], parts=parts, early=False)
        rows.append(dict(pixels=pixels, instances=instances, plan=plan, wait=wait, uses=uses))
    return dict(exact=state['ladder'], cache=rows, counters=state['counters'])
