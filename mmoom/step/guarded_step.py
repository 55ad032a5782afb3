"""The guarded step: the one place where a batch is attempted, retried or skipped."""

from __future__ import annotations

import functools
from typing import Any

from mmoom.nonfinite.policy import SkipOptions, Skipper
from mmoom.oom.policy import FitOptions, Fitter
from mmoom.step.context import Trainer
from mmoom.step.recipe import Recipe
from mmoom.step.transaction import Transaction
from mmoom.step.work import Work

STATE_VERSION = 1


class GuardedStep:
    """Either policy may be absent. Its faults then reach the user as they would without mmoom."""

    def __init__(self, trainer: Trainer, skip: SkipOptions | None, fit: FitOptions | None) -> None:
        self.trainer = trainer
        self.skipper = None if skip is None else Skipper(trainer, skip)
        self.fitter = None if fit is None else Fitter(trainer, fit)

    def __call__(self, work: Work) -> Any:
        step = Transaction(self.trainer, work)
        attempt = (
            functools.partial(self.fitter.attempt, step)
            if self.fitter
            else step.attempt_making_room
        )
        with self.trainer.journal.recording_stops():
            outcome = self.skipper.attempt(step, attempt) if self.skipper else attempt(Recipe())
        if not outcome.done:
            return step.abandon()
        if outcome.loss is not None:
            self.trainer.journal.plot('loss', loss=outcome.loss)
        return outcome.outputs

    def counters(self) -> dict[str, int]:
        counters = dict(self.fitter.counters) if self.fitter else {}
        if self.skipper and self.skipper.tally.total:
            counters['skipped_batches'] = self.skipper.tally.total
        return counters

    def summarise(self) -> None:
        for policy in self._policies().values():
            policy.summarise()

    def state_dict(self) -> dict[str, Any]:
        """Plain data, so that a checkpoint loads without mmoom. docs/events.md has the format."""
        states = {name: policy.state_dict() for name, policy in self._policies().items()}
        return dict(version=STATE_VERSION, **states)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.trainer.journal.optional("restore mmoom's counters and plans"):
            if state['version'] > STATE_VERSION:
                raise ValueError(f'they are of version {state["version"]}: upgrade mmoom')
            for name, policy in self._policies().items():
                if name in state:
                    policy.load_state_dict(state[name])

    def _policies(self) -> dict[str, Skipper | Fitter]:
        policies: dict[str, Skipper | Fitter | None] = dict(skips=self.skipper, plans=self.fitter)
        return {name: policy for name, policy in policies.items() if policy is not None}
