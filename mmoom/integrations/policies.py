"""The policies of a guarded step, in order, for every framework."""

from __future__ import annotations

from typing import Any, Sequence

from mmoom.divergence.policy import DivergenceOptions, DivergencePolicy
from mmoom.divergence.watch import SpikeWatch
from mmoom.memory.budget import budget_for
from mmoom.nonfinite.policy import NonFinitePolicy, SkipOptions
from mmoom.oom.own_memory import OwnMemoryPolicy
from mmoom.oom.policy import OOMOptions, OOMPolicy
from mmoom.replay.policy import ReplayOptions, ReplayPolicy, Surroundings
from mmoom.step.context import RunContext
from mmoom.step.guarded_step import GuardedStep
from mmoom.step.policy import Policy


def guarded_step(
    context: RunContext, options: Sequence[Any], surroundings: Surroundings | None = None
) -> GuardedStep:
    """Each of `options` turns a policy on. Saving steps for a replay needs `surroundings`."""
    given = {type(one): one for one in options}
    oom, divergence = given.get(OOMOptions), given.get(DivergenceOptions)
    skip = given.get(SkipOptions, divergence and SkipOptions())
    budget = budget_for(context.device, oom.limit if oom else None, context.resident_tensors)
    policies: list[Policy] = []
    if skip:
        watch = DivergencePolicy(context, divergence) if divergence else SpikeWatch(context)
        policies += [NonFinitePolicy(context, skip), watch]
        if surroundings:
            replay = given.get(ReplayOptions, ReplayOptions())
            policies.insert(0, ReplayPolicy(context, replay, surroundings, watch.normal))
    if oom:
        policies.append(OOMPolicy(context, budget, oom.exact_only))
    return GuardedStep(context, [*policies, OwnMemoryPolicy(context, budget)])
