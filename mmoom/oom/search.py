"""How the search for one batch's plan stands. All ranks choose alike."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmoom.oom.plan import Plan
from mmoom.oom.plan_cache import Load
from mmoom.oom.planner import next_level
from mmoom.step.recipe import Outcome


@dataclass
class Search:
    """load, pixels, own_need: this rank's batch, and the plan that it was thought to need.
    size: the smallest batch of any rank.
    opening, failed, expected: levels, as for `next_level`.
    surprise: the last failure of a plan that was thought to fit.
    garbage: the bytes that were collected after the first such failure.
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
    surprise: Outcome | None = None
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
    def is_last_exact_try(self) -> bool:
        later = self.plans[self.level + 1 :]
        return bool(self.failed) and not any(plan.is_bit_exact for plan in later)

    def choose(self) -> bool:
        """Go on to the next plan, if one is left."""
        level = next_level(self.plans, self.opening, self.failed, self.garbage > 0, self.expected)
        if level is not None:
            self.level = level
        return level is not None
