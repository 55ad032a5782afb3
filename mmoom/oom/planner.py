"""Choose the next plan to try. These functions run no pass and log nothing.

A level is an index into `candidates`. The ranks vote on levels, but a level is never stored.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import Sequence

from mmoom.oom.plan import PART_COUNTS, Blocks, Plan


def candidates(exact_plans: Sequence[Blocks], size: int) -> list[Plan]:
    """The plans for a batch of `size` samples, with those that change the least first."""
    plans = [Plan(blocks, depth=depth) for depth, blocks in enumerate([{}, *exact_plans])]
    if size > 1:
        blocks, depth = plans[-1].recompute, plans[-1].depth
        plans += [Plan(blocks, parts, depth=depth) for parts in PART_COUNTS if 1 < parts < size]
        plans += [Plan(blocks, size, early, depth) for early in (False, True)]
    return plans


def level_of(plan: Plan, plans: Sequence[Plan]) -> int:
    """The first of `plans` that saves as much as `plan`, or else the last."""
    return min(bisect_left(plans, plan), len(plans) - 1)


def next_level(
    plans: Sequence[Plan], known: int, is_due: bool, failed: Sequence[int], found_garbage: bool
) -> int | None:
    """The level to try after those that have `failed` on this batch, or None if none is left.

    Batches of this size needed level `known`. If it `is_due`, lighter levels are tested first.
    """
    opening = sorted({0, max(known - 1, 0), known}) if is_due else [known]
    if len(failed) < len(opening):
        return opening[len(failed)]
    level = failed[-1]
    is_last = level + 1 == len(plans)
    # The shortage may have passed, so the known plan gets a second try before exactness is lost.
    is_worth_repeating = found_garbage or is_last or not plans[level + 1].is_bit_exact
    if len(failed) == len(opening) and is_worth_repeating:
        return level
    return None if is_last else level + 1
