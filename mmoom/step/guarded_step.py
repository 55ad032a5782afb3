"""Run each batch through a list of policies."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from mmoom.step.context import RunContext
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Recipe
from mmoom.step.transaction import Transaction
from mmoom.step.work import Work

STATE_VERSION = 2


class GuardedStep:
    """The first policy is the outermost. A fault that has no policy reaches the user unchanged."""

    def __init__(self, context: RunContext, policies: Sequence[Policy]) -> None:
        self.context = context
        self._policies = policies

    def __call__(self, work: Work) -> Any:
        step = Transaction(self.context, work, self._policies)
        attempt: Attempter = step.attempt
        for policy in reversed(self._policies):
            attempt = functools.partial(policy.run, step, inner=attempt)
        with self.context.journal.recording_stops():
            outcome = attempt(Recipe(tolerated=self.context.window_status))
            if not outcome.done:
                return step.skip()
        if outcome.loss is not None:
            self.context.journal.plot('loss', loss=outcome.loss)
        return outcome.outputs

    def counters(self) -> dict[str, int]:
        return {name: n for policy in self._policies for name, n in policy.counters().items()}

    def summarise(self) -> None:
        for policy in self._policies:
            policy.summarise()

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
