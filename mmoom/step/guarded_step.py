"""The guarded step: the one place where a batch is attempted, retried or skipped."""

from __future__ import annotations

import functools
from typing import Any

from mmoom.nonfinite.policy import NonFinitePolicy, SkipOptions
from mmoom.oom.policy import OOMOptions, OOMPolicy
from mmoom.step.context import RunContext
from mmoom.step.recipe import Recipe
from mmoom.step.transaction import Transaction
from mmoom.step.work import Work

STATE_VERSION = 1


class GuardedStep:
    """Either policy may be absent. Its faults then reach the user as they would without mmoom."""

    def __init__(
        self, context: RunContext, skip: SkipOptions | None, fit: OOMOptions | None
    ) -> None:
        self.context = context
        self.skipper = None if skip is None else NonFinitePolicy(context, skip)
        self.fitter = None if fit is None else OOMPolicy(context, fit)

    def __call__(self, work: Work) -> Any:
        step = Transaction(self.context, work)
        attempt = (
            functools.partial(self.fitter.attempt, step)
            if self.fitter
            else step.attempt_making_room
        )
        with self.context.journal.recording_stops():
            outcome = self.skipper.attempt(step, attempt) if self.skipper else attempt(Recipe())
        if not outcome.done:
            return step.abandon()
        if outcome.loss is not None:
            self.context.journal.plot('loss', loss=outcome.loss)
        return outcome.outputs

    def counters(self) -> dict[str, int]:
        counters = dict(self.fitter.counters) if self.fitter else {}
        if self.skipper and self.skipper.skip_limit.total:
            counters['skipped_batches'] = self.skipper.skip_limit.total
        return counters

    def summarise(self) -> None:
        for policy in self._policies().values():
            policy.summarise()

    def state_dict(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint loads without mmoom. docs/events.md has the format."""
        states = {name: policy.state_dict() for name, policy in self._policies().items()}
        return dict(version=STATE_VERSION, **states)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.context.journal.optional("restore mmoom's counters and plans"):
            if state['version'] > STATE_VERSION:
                raise ValueError(f'they are of version {state["version"]}: upgrade mmoom')
            for name, policy in self._policies().items():
                if name in state:
                    policy.load_state_dict(state[name])

    def _policies(self) -> dict[str, NonFinitePolicy | OOMPolicy]:
        policies: dict[str, NonFinitePolicy | OOMPolicy | None] = dict(
            skips=self.skipper, plans=self.fitter
        )
        return {name: policy for name, policy in policies.items() if policy is not None}
