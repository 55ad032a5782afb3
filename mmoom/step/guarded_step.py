"""Run each batch through a list of policies."""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter
from typing import Any, Sequence

from mmoom.errors import TrainingStopped
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.step.context import RunContext
from mmoom.step.merged_groups import MergingMonitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Outcome, Recipe
from mmoom.step.transaction import Transaction
from mmoom.step.work import Work
from mmoom.utils.text import listed

STATE_VERSION = 2


class GuardedStep:
    """The first policy is the outermost. A fault that has no policy reaches the user unchanged."""

    def __init__(self, context: RunContext, policies: Sequence[Policy]) -> None:
        self.context = context
        self._policies = policies
        self._timing = Timing()
        self._has_started = False

    def __call__(self, work: Work) -> Any:
        step = None
        if not self._has_started:  # after a resume, the events say nothing of earlier iterations
            self._has_started = True
            self.context.journal.record('time', 'start', 'guarding from here on.', logging.DEBUG)
        with self.context.journal.recording_stops(), self.context.replicas.around_step():
            try:
                watchers = [*(one.monitor for one in self._policies), MergingMonitor]
                step = Transaction(self.context, work, watchers)
                outcome = self._run(step)
            except Exception as error:
                if step is None or not step.has_raised:
                    self.stop_if_out_of_memory(error)
                raise
            if not outcome.done:
                return step.skip()
        if outcome.loss is not None:
            self.context.journal.plot('loss', loss=outcome.loss)
        return outcome.outputs

    def stop_if_out_of_memory(self, error: Exception) -> None:
        """For an error in mmoom's own work around the user's step, after its second try."""
        if is_out_of_memory(error) and not isinstance(error, TrainingStopped):
            message = (
                f'Training stopped at iteration {self.context.journal.iteration}: memory is too '
                "full even for mmoom's small copies and checks around the step. Look for a leak, "
                f'or for another process that takes the memory. ({error})'
            )
            raise self.context.journal.stop('oom', message, error=str(error)) from error

    def _run(self, step: Transaction) -> Outcome:
        attempt: Attempter = step.attempt
        for policy in reversed(self._policies):
            attempt = functools.partial(policy.run, step, inner=attempt)
        start = time.perf_counter()
        outcome = attempt(Recipe(tolerated=self.context.window_status))
        was_retried = step.attempts > 1 or not outcome.done
        is_stock = outcome.recipe.is_stock or outcome.recipe.full_precision
        self._timing.add(time.perf_counter() - start, step.committed_seconds, is_stock, was_retried)
        if step.has_failed and (traces := step.traces()):
            self._warn_of(traces)
        return outcome

    def _warn_of(self, traces: list[str]) -> None:
        names = listed([f'`{name}`' for name in traces], most=5)
        message = (
            f'iteration {self.context.journal.iteration} was not rolled back whole. There was '
            f'no copy of {names}, which the step may have changed. So the weights may differ from '
            'those of a run without this fault.'
        )
        self.context.journal.record(
            'rollback', 'incomplete', message, names=traces[:100], exact=False
        )

    def counters(self) -> dict[str, int]:
        return {name: n for policy in self._policies for name, n in policy.counters().items()}

    def summarise(self) -> None:
        """All ranks call it together, at the end of training."""
        for policy in self._policies:
            policy.summarise()
        self.record_time()

    def record_time(self) -> None:
        if seconds := self._timing.as_data():
            message = 'Seconds in training steps, and those lost to faults.'
            self.context.journal.record('time', 'summary', message, logging.DEBUG, seconds=seconds)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint loads without mmoom. docs/events.md has the format."""
        states = {policy.key: policy.state_dict() for policy in self._policies if policy.key}
        return dict(version=STATE_VERSION, **states)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.context.journal.optional("restore mmoom's counters and plans"):
            if state['version'] > STATE_VERSION:
                raise ValueError(f'they are of version {state["version"]}: upgrade mmoom')
            for policy in self._policies:
                if policy.key in state:
                    policy.load_state_dict(state[policy.key], state['version'])


class Timing:
    """What faults and their rescues cost. Each attempt ends with a sync, so a clock will do."""

    def __init__(self) -> None:
        self._total = self._lost = 0.0
        self._seconds = {True: 0.0, False: 0.0}  # that trained, by whether it was the stock step
        self._steps: Counter[bool] = Counter()

    def add(self, seconds: float, committed: float, is_stock: bool, was_retried: bool) -> None:
        """`committed` is the part of a step's `seconds` that trained, so 0 after a skip."""
        is_first = not self._total  # it also loads kernels
        self._total += seconds
        self._lost += (seconds - committed) * was_retried
        if committed and not is_first:
            self._seconds[is_stock] += committed
            self._steps[is_stock] += 1

    def as_data(self) -> dict[str, float] | None:
        """None if nothing was lost."""
        if not self._lost:
            return None
        seconds = dict(total=self._total, lost=self._lost)
        if len(self._steps) == 2:
            stock, planned = (self._seconds[one] / self._steps[one] for one in (True, False))
            seconds['slowdown'] = planned / stock
        return {name: round(value, 3) for name, value in seconds.items()}
