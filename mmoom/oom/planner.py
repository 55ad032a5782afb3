"""Choose the next plan to try. These functions run no pass and log nothing.

A level is an index into `candidates`. The ranks vote on levels, but a level is never stored.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Sequence

from mmoom.oom.plan import Plan
from mmoom.oom.plan_cache import Load
from mmoom.step.recipe import Outcome

# Stored plans may have any of these counts, and keep it.
_STORED_COUNTS = sorted(base << power for base in (2, 3) for power in range(30))


def candidates(exact_plans: Sequence[Plan], size: int, splits_exactly: bool = False) -> list[Plan]:
    """The plans for a batch of `size` samples, with those that change the least first.

    A split that changes the update has as few parts as recomputing allows. If the model
    `splits_exactly`, more parts are faster than that.
    """
    plans = [replace(plan, depth=depth) for depth, plan in enumerate([Plan(), *exact_plans])]
    if size > 1:
        # One sample can't be chunked, and a plan with chunks has the larger blocks.
        deepest, unchunked = plans[-1], [p for p in plans if p.is_bit_exact][-1]
        usual = plans[0] if splits_exactly else [p for p in plans if p.on_device is None][-1]
        counts = {*_fewest_parts(size), *(parts for parts in _STORED_COUNTS if parts < size)}
        splits = [replace(usual, parts=parts) for parts in counts]
        if splits_exactly and size > 2:  # recomputing a little is faster than twice as many passes
            light = [p for p in plans if p.recompute and p.is_bit_exact and p.on_device is None]
            splits += [replace(plan, parts=math.ceil(size / 2)) for plan in light[:1]]
        plans += sorted(splits)
        plans += [replace(deepest, parts=size)] * (deepest is not usual)
        plans += [replace(unchunked, parts=size, early=True)]
    return plans


def level_of(plan: Plan, plans: Sequence[Plan]) -> int:
    """The first of `plans` that saves as much as `plan`, or else the last."""
    size = plans[-1].parts
    if 1 < size < plan.parts <= _STORED_COUNTS[bisect_left(_STORED_COUNTS, size)]:
        plan = replace(plan, parts=size)  # that count stands for one sample a part
    return min(bisect_left(plans, plan), len(plans) - 1)


def first_fitting(plans: Sequence[Plan], fits: Sequence[bool], start: int = 0) -> int:
    """The first level from `start` on that is expected to fit.

    An estimate must not cost exactness, so the last plan of each kind is tried in any case.
    """
    for level in range(start, len(plans) - 1):
        if fits[level] or _exactness(plans[level]) != _exactness(plans[level + 1]):
            return level
    return len(plans) - 1


def next_level(
    plans: Sequence[Plan],
    opening: Sequence[int],
    failed: Sequence[int],
    found_garbage: bool,
    expected: int = 0,
    may_go_on: bool = False,
) -> int | None:
    """The level to try after those that have `failed` on this batch, or None if none is left.

    `opening` ends with the level that batches of this size needed. Lighter ones are tested first.
    `expected` is the level that is thought to fit after the last failure.
    `may_go_on`: the shortage is known to last, or the next plan changes no more than this one.
    """
    if len(failed) < len(opening):
        return opening[len(failed)]
    level = failed[-1]
    is_last = level + 1 == len(plans)
    # The shortage may have passed, so the known plan gets a second try before exactness is lost.
    is_worth_repeating = (
        found_garbage or is_last or not (may_go_on or plans[level + 1].is_bit_exact)
    )
    if len(failed) == len(opening) and is_worth_repeating:
        return level
    is_last_exact = plans[level].is_bit_exact and (is_last or not plans[level + 1].is_bit_exact)
    if is_last_exact and not may_go_on and len(failed) == len(opening) + 1:
        return level  # two failures may still be chance
    later = range(max(level + 1, expected), len(plans))
    return next((one for one in later if _is_worth_trying(plans, one)), None)


def opening_levels(plans: Sequence[Plan], known: int, lightest: int) -> list[int]:
    """`lightest` is the first level that may fit by now, or `known` if it isn't time for a test."""
    lighter = [level for level in range(lightest, known) if _is_worth_trying(plans, level)]
    return sorted({*lighter[:1], *lighter[-1:], known})


def _fewest_parts(size: int) -> set[int]:
    """Memory depends on the largest part, so each size of that gets the fewest parts."""
    return {math.ceil(size / largest) for largest in range(1, size)}


def _is_worth_trying(plans: Sequence[Plan], level: int) -> bool:
    return plans[level].parts in (1, *_fewest_parts(plans[-1].parts))


def _exactness(plan: Plan) -> tuple[bool, bool]:
    return plan.is_bit_exact, plan.parts == 1


@dataclass
class Search:
    """load, pixels, own_need: this rank's batch, and the plan that it was thought to need.
    size: the smallest batch of any rank.
    opening, failed, expected, may_go_on: as for `next_level`.
    surprise: the last failure of a plan that was thought to fit.
    garbage: the bytes that were collected after such a failure, if it `has_collected`.
    failed_call: the last failure in a call that can run on the host.
    """

    load: Load
    pixels: int
    own_need: Plan
    size: int
    plans: list[Plan]
    opening: list[int]
    level: int = 0
    failed: list[int] = field(default_factory=list)
    expected: int = 0
    may_go_on: bool = False
    surprise: Outcome | None = None
    has_collected: bool = False
    garbage: int = 0
    failed_call: Outcome | None = None

    @property
    def plan(self) -> Plan:
        return self.plans[self.level]

    @property
    def known(self) -> int:
        """The level that batches of this size have needed."""
        return self.opening[-1]

    @property
    def past_chunks(self) -> int:
        """The next level, or the first split if only plans with chunks come before that."""
        for level, plan in enumerate(self.plans[self.level + 1 :], self.level + 1):
            if plan.is_bit_exact or plan.parts > 1:
                return level
        return self.level + 1

    @property
    def has_finer_split(self) -> bool:
        """Is this plan a split, and does a later one have more parts?"""
        return 1 < self.plan.parts < self.plans[-1].parts

    @property
    def is_last_exact_try(self) -> bool:
        later = self.plans[self.level + 1 :]
        return bool(self.failed) and not any(plan.is_bit_exact for plan in later)

    def choose(self) -> bool:
        """Go on to the next plan, if one is left."""
        level = next_level(
            self.plans, self.opening, self.failed, self.garbage > 0, self.expected, self.may_go_on
        )
        if level is not None:
            self.level = level
        return level is not None
