"""Remember the plan that each size of batch needs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

from mmoom.oom.plan import Plan

# A plan is used this many times before a lighter one is tried. Each failure doubles the wait.
_FIRST_WAIT = 4
_LONGEST_WAIT = 256


def pixels_of(samples: Sequence[tuple[int, int]]) -> int:
    """Batches are padded to their largest image."""
    return max(pixels for pixels, _ in samples) * len(samples)


class Load(NamedTuple):
    """A batch's size in coarse steps: 19% in pixels, and a doubling in instances."""

    pixels: int
    instances: int

    @classmethod
    def of(cls, samples: Sequence[tuple[int, int]]) -> Load:
        """From each sample's pixels and instances."""
        instances = sum(count for _, count in samples)
        return cls(round(4 * math.log2(1 + pixels_of(samples))), instances.bit_length())

    def within(self, other: Load) -> bool:
        return self.pixels <= other.pixels and self.instances <= other.instances


@dataclass
class Entry:
    plan: Plan
    wait: int = _FIRST_WAIT
    uses: int = 0

    def wait_longer(self) -> None:
        is_new_shortage = self.uses > 2 * _LONGEST_WAIT
        self.wait = _FIRST_WAIT if is_new_shortage else min(2 * self.wait, _LONGEST_WAIT)
        self.uses = 0


@dataclass
class PlanCache:
    entries: dict[Load, Entry] = field(default_factory=dict)

    def needed(self, load: Load) -> Plan:
        """What this load last needed, or else the most that a lighter load needed."""
        if load in self.entries:
            return self.entries[load].plan
        return max((e.plan for key, e in self.entries.items() if key.within(load)), default=Plan())

    def similar_need(self, load: Load) -> Plan:
        """What a load with as many pixels, and up to twice the instances, has needed."""
        entry = self.entries.get(load._replace(instances=load.instances + 1))
        return entry.plan if entry else Plan()

    def is_due(self, load: Load) -> bool:
        """Is it time to test whether memory has come back?"""
        entry = self.entries.get(load)
        return entry is not None and Plan() < entry.plan and entry.uses >= entry.wait

    def record(self, load: Load, plan: Plan) -> None:
        """This load has just run with this plan."""
        was_due = self.is_due(load)
        entry = self.entries.setdefault(load, Entry(plan))
        if plan < entry.plan:  # memory came back, so the other loads may need less too
            # The waits stay: near the limit, a lighter plan fits one batch and fails on the next.
            for other in self.entries.values():
                other.uses = max(other.uses, other.wait)
        elif was_due or entry.plan < plan:  # a lighter plan failed, as it would on heavier loads
            for key, other in self.entries.items():
                if load.within(key) and not plan < other.plan:
                    other.wait_longer()
        entry.plan = plan
        entry.uses += 1
        for key, other in self.entries.items():
            if key.within(load):
                other.plan = min(other.plan, plan)
