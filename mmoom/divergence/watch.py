"""Note spikes and leave training as it is, so that a later stop can name its cause."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

from mmoom.divergence.history import WINDOW, History, Spike
from mmoom.divergence.messages import RankReport, SpikeReport
from mmoom.divergence.monitor import SpikeMonitor
from mmoom.step.context import Listener, RunContext
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Outcome, Recipe, Until
from mmoom.step.transaction import Transaction


class _Doubt(NamedTuple):
    """Why the weights may be spoiled. Of the ranks' doubts, the lowest is the one to tell."""

    iteration: int
    is_unexplained: bool
    text: str


class SpikeWatch(Policy, Listener):
    """It refuses only a retry in fp32 that ruins BatchNorm's statistics, as that retry is ours."""

    can_rewind = False

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._history = History()
        self._monitor: SpikeMonitor | None = None
        self._calm_steps = 0
        self._has_seen_inputs = False
        self._doubt: _Doubt | None = None
        context.listeners.append(self)

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        self._note_first_inputs(step)
        try:
            return self._judge(step, recipe, inner)
        finally:
            self._monitor = None  # it would keep the step's batch and copies alive

    def _judge(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        outcome = inner(recipe)
        if not outcome.done or self._monitor is None:
            return outcome
        spikes = self._monitor.spikes
        self._calm_steps = 0 if spikes else self._calm_steps + 1
        if spikes and self._doubt is None:
            self._note_doubt(step, spikes)
        self._note_trained_step()
        if self._calm_steps >= WINDOW:
            self._doubt = None
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor | None:
        if recipe.until is not Until.UPDATE:
            return None
        return self._watch(step, ['variance'] if recipe.full_precision else [])

    def agreed_doubt(self) -> str | None:
        doubts = list(filter(None, self._context.peers.gather(self._doubt)))
        return min(doubts).text if doubts else None

    def trusts_weights(self) -> bool:
        return self.agreed_doubt() is None

    def normal(self) -> dict[str, Any]:
        return self._history.state_dict()

    def _note_doubt(self, step: Transaction, spikes: list[Spike]) -> None:
        context, samples, at = self._context, step.samples(), self._context.journal.iteration
        is_flawed = self._history.mark_bright(samples)
        report = SpikeReport([RankReport(spikes, samples)])
        on_rank = f' on rank {context.peers.rank}' * (context.peers.size > 1)
        text = f'Iteration {at} trained on a spike{on_rank}: {report.account()}'
        self._doubt = _Doubt(at, not is_flawed, text)
        details: dict[str, Any] = dict(report.details(), ranks=[context.peers.rank])
        if is_flawed:
            feature = 'DivergenceHook' if context.journal.has_config else 'divergence=True'
            message = f'{text} {feature} would have skipped it.'
            context.journal.record('divergence', 'trained', message, **details)
        else:
            context.journal.say(text)

    def _watch(self, step: Transaction, refuses: Sequence[str]) -> SpikeMonitor:
        self._monitor = SpikeMonitor(self._history, step, refuses)
        return self._monitor

    def _note_first_inputs(self, step: Transaction) -> None:
        if not self._has_seen_inputs and not self._history.largest_input:
            self._history.largest_input = max((one.largest for one in step.samples()), default=0)
        self._has_seen_inputs = True

    def _note_trained_step(self) -> None:
        reading = self._monitor.reading if self._monitor else None
        if reading and all(map(math.isfinite, (reading.gradient, *reading.terms.values()))):
            self._history.add(reading)
