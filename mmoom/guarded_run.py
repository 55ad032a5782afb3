"""The policies of a guarded step, in order, for every framework."""

from __future__ import annotations

from typing import Any, Sequence

from mmoom.data.left_out import LeftOut
from mmoom.data.policy import DataPolicy
from mmoom.divergence.policy import DivergenceOptions, DivergencePolicy
from mmoom.divergence.rewinds import Logs
from mmoom.divergence.watch import SpikeWatch
from mmoom.memory.budget import budget_for
from mmoom.nonfinite.policy import NonFinitePolicy, SkipOptions
from mmoom.oom.own_memory import OwnMemoryPolicy
from mmoom.oom.policy import OOMOptions, OOMPolicy
from mmoom.replay.policy import ReplayOptions, ReplayPolicy, Surroundings
from mmoom.step.context import RunContext
from mmoom.step.guarded_step import GuardedStep
from mmoom.step.policy import Policy
from mmoom.step.sample_search import SampleSearch


def skip_options(options: Sequence[Any]) -> SkipOptions | None:
    """None if no batch is to be skipped. DivergenceHook alone skips by the default limits."""
    given = {type(one): one for one in options}
    return given.get(SkipOptions, given.get(DivergenceOptions) and SkipOptions())


def guarded_step(
    context: RunContext,
    options: Sequence[Any],
    surroundings: Surroundings | None = None,
    logs: Logs | None = None,
) -> GuardedStep:
    """Each of `options` turns a policy on. Saving steps for a replay needs `surroundings`."""
    given = {type(one): one for one in options}
    oom, divergence = given.get(OOMOptions), given.get(DivergenceOptions)
    skip = skip_options(options)
    budget = budget_for(context.device, oom.limit if oom else None, context.resident_tensors)
    policies: list[Policy] = []
    if skip:
        search = SampleSearch(context)
        watch = (
            DivergencePolicy(context, divergence, search, logs or Logs())
            if divergence
            else SpikeWatch(context)
        )
        left_out = LeftOut(context, search, skip.max_consecutive, skip.max_share)
        policies.append(DataPolicy(context, search, left_out))
        policies += [NonFinitePolicy(context, skip, search, watch), watch]
        if surroundings:
            replay = given.get(ReplayOptions, ReplayOptions())
            policies.insert(0, ReplayPolicy(context, replay, surroundings, watch.normal))
    if oom:
        policies.append(OOMPolicy(context, budget, oom.exact_only))
    return GuardedStep(context, [*policies, OwnMemoryPolicy(context, budget)])
