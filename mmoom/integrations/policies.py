"""The policies of a guarded step, in order, for every framework."""

from __future__ import annotations

from mmoom.memory.budget import budget_for
from mmoom.nonfinite.policy import NonFinitePolicy, SkipOptions
from mmoom.oom.own_memory import OwnMemoryPolicy
from mmoom.oom.policy import OOMOptions, OOMPolicy
from mmoom.step.context import RunContext
from mmoom.step.guarded_step import GuardedStep
from mmoom.step.policy import Policy


def guarded_step(
    context: RunContext, skip: SkipOptions | None, oom: OOMOptions | None
) -> GuardedStep:
    budget = budget_for(context.device, oom.limit if oom else None, context.resident_tensors)
    policies: list[Policy] = [NonFinitePolicy(context, skip)] if skip else []
    if oom:
        policies.append(OOMPolicy(context, budget, oom.exact_only))
    return GuardedStep(context, [*policies, OwnMemoryPolicy(context, budget)])
