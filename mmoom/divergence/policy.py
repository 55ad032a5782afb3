"""The policy for spikes and divergence: skip, rewind, lower the learning rate, or stop."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Iterator

from mmoom.divergence.history import EXTREME, FEWEST, History, Spike
from mmoom.divergence.kept_states import KeptState, KeptStates, Parameters
from mmoom.divergence.messages import RankReport, SpikeReport
from mmoom.divergence.monitor import MEASURES
from mmoom.divergence.suspects import losses_alone, mark_bright, mark_lossy
from mmoom.divergence.watch import SpikeWatch
from mmoom.memory.allocation_errors import with_second_try
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.step.context import RunContext
from mmoom.step.policy import Attempter, Monitor
from mmoom.step.recipe import Outcome, Recipe, Status, Until
from mmoom.step.samples import listed
from mmoom.step.skip_limit import SkipLimit
from mmoom.step.transaction import Transaction
from mmoom.utils.patching import patched

_FAULTS = (Status.OVERFLOW, Status.SPIKE, Status.NON_FINITE)
# After this many faults in a row, the batch is tried with earlier weights.
_STREAK = 3
_MOST_IN_A_ROW = 20
# How far the loss of the last few steps may be above that of a kept state.
_DIVERGED, _TOO_HIGH_TO_KEEP = 10, 2
_MOST_INTERVALS_WAITED = 10
# A divergence within so many iterations of the last one has the same cause.
_SOON = 2000
_MOST_HALVINGS = 8
_FREE_SEARCHES, _ITERATIONS_PER_SEARCH = 5, 100


@dataclass(frozen=True)
class DivergenceOptions:
    lr_scale: float = 1.0

    def __post_init__(self) -> None:
        if type(self.lr_scale) not in (int, float) or not 0 < self.lr_scale < math.inf:
            raise ValueError(f'lr_scale must be a number above 0, not {self.lr_scale!r}.')


class DivergencePolicy(SpikeWatch):
    """After a rewind the outcome is SPIKE, so that no other policy runs the batch again."""

    key = 'divergence'

    def __init__(self, context: RunContext, options: DivergenceOptions) -> None:
        super().__init__(context)
        self._journal, self._peers = context.journal, context.peers
        self._options = options
        self._kept = KeptStates(context)
        self._skip_limit = SkipLimit(_MOST_IN_A_ROW, max_share=0.5)
        self._counters: Counter[str] = Counter()
        self._halvings = 0
        self._last_rewind: int | None = None
        self._trouble: list[int] = []  # the iterations of the present streak of faults
        self._accepted_level = 0.0
        self._searches = self._last_search = 0
        self._is_testing = self._has_started = False
        context.has_divergence_policy = True

    @property
    def _lr_scale(self) -> float:
        return self._options.lr_scale * 0.5**self._halvings

    def _judge(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        at = self._journal.iteration
        if not self._has_started and self._lr_scale != 1:
            message = f'the learning rate is {self._lr_scale:.3g} of the one that the log shows.'
            self._journal.record(
                'divergence', 'scale', message, exact=False, **self._rate_details()
            )
        self._has_started = True
        if not step.has_failed and (rewound := self._before_step(step, recipe, inner)):
            return rewound
        outcome = inner(recipe)
        if outcome.done:
            self._trouble = []
            self._skip_limit.add(lost=False)
            self._note_normal_step()
        if outcome.done or outcome.status not in _FAULTS:
            return outcome

        spikes = self._monitor.spikes if self._monitor else []
        if is_new := at not in self._trouble:
            self._trouble.append(at)
        is_telling = is_new and outcome.status is not Status.OVERFLOW  # a scaler causes some
        if is_telling and (cause := self._why_diverged(outcome, recipe, inner)):
            return self._rewind(step, recipe, cause, self._trouble[0])
        if outcome.status is not Status.SPIKE or recipe.full_precision:
            return outcome
        report = self._investigate(step, spikes)
        self._skip_limit.add(lost=True)
        if excess := self._skip_limit.excess():
            self._accept_or_stop(report, excess)
            return self.run(step, recipe, inner)
        self._counters['skipped_spikes'] += 1
        message = f'iteration {at} was skipped as a spike: {report.account()}'
        may_be_chance = len(self._trouble) > 1 and not report.flawed
        step.record_skip('divergence', message, may_be_chance, **report.details())
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        if recipe.until is not Until.UPDATE and not self._is_testing:
            return Monitor()
        monitor = self._watch(step, MEASURES)
        if self._lr_scale != 1:
            monitor.update_context = self._scaled_rate
        return monitor

    def counters(self) -> dict[str, int]:
        return dict(self._counters)

    def summarise(self) -> None:
        if counters := self.counters():
            counts = ', '.join(f'{name.replace("_", " ")}: {n}' for name, n in counters.items())
            rate = f' The learning rate ended at {self._lr_scale:.3g} of the configured one.'
            message = f'{counts}.{rate * bool(self._halvings)}'
            self._journal.record(
                'divergence', 'summary', message, lr_scale=self._lr_scale, **counters
            )

    def state_dict(self) -> dict[str, Any]:
        return dict(
            history=self._history.state_dict(),
            halvings=self._halvings,
            last_rewind=self._last_rewind,
            counters=self.counters(),
        )

    def load_state_dict(self, state: dict[str, Any], version: int) -> None:
        self._history = History.from_state(state['history'])
        self._halvings, self._last_rewind = state['halvings'], state['last_rewind']
        self._counters = Counter(state['counters'])
        self._kept, self._trouble = KeptStates(self._context), []
        self._has_started = False

    def _rate_details(self) -> dict[str, Any]:
        return dict(lr_scale=self._lr_scale, halvings=self._halvings)

    @contextmanager
    def _scaled_rate(self) -> Iterator[None]:
        """Schedulers and checkpoints never see it, so it works with any schedule and a resume."""
        rates = [(group, group['lr']) for group in self._context.optimizer.param_groups]
        for group, rate in rates:
            group['lr'] = rate and rate * self._lr_scale
        try:
            yield
        finally:
            for group, rate in rates:
                group['lr'] = rate

    def _before_step(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome | None:
        """Now and then, look for a slow rise of the loss, and keep a state if all is well."""
        at, waited = self._journal.iteration, self._kept.intervals_waited()
        is_due = waited and not self._trouble and not self._context.window_has_gradients
        if not is_due and at % FEWEST:
            return None
        level, usual = self._history.level, self._usual_level()
        has_risen, is_high = self._peers.highest(
            _DIVERGED * usual < level < math.inf, level > _TOO_HIGH_TO_KEEP * usual
        )
        if has_risen and (state := self._kept.before(at - FEWEST)):
            most = math.sqrt(_DIVERGED) * usual
            if not self._is_normal_with(state, recipe, inner, most):
                self._accepted_level = level  # the data or the loss has changed, not the weights
            elif not self._is_normal(recipe, inner, most):  # or this is just an easy batch
                cause = f'the loss rose from {usual:.3g} to {level:.3g}'
                return self._rewind(step, recipe, cause, at - FEWEST)
        if is_due and (not is_high or waited >= _MOST_INTERVALS_WAITED):
            self._kept.keep(self._history)
        return None

    def _usual_level(self) -> float:
        levels = [state.level for state in self._kept.states]
        return max(min(levels, default=math.inf), self._accepted_level)

    def _note_normal_step(self) -> None:
        super()._note_normal_step()
        for state in self._kept.states:  # the first was taken before any loss was known
            if state.level == math.inf:
                state.level = self._history.level

    def _why_diverged(self, failed: Outcome, recipe: Recipe, inner: Attempter) -> str | None:
        context, count = self._context, len(self._trouble)
        if failed.status is Status.NON_FINITE:
            names = with_second_try(lambda: non_finite_weights(context.model, context.device))
            if names := next(filter(None, self._peers.gather(names)), []):
                return f'the weights {listed(names, most=3)} became non-finite'
        state = self._kept.before(self._trouble[0])
        if count % _STREAK == 0 and state and self._is_normal_with(state, recipe, inner):
            return f'{count} batches in a row were spikes or non-finite'
        return None

    def _is_normal_with(
        self, state: KeptState, recipe: Recipe, inner: Attempter, most_loss: float = math.inf
    ) -> bool:
        """If earlier weights have no trouble with this batch, the present ones are at fault."""
        present = None
        with self._journal.optional('try a batch with earlier weights'):
            present = Parameters(self._context.model)
        if self._peers.highest(present is None)[0] or present is None:
            return False
        history = self._history
        try:
            state.load_parameters()
            if (earlier := History.from_state(state.history)).is_settled:
                self._history = earlier
            return self._is_normal(recipe, inner, most_loss)
        finally:
            present.restore()
            self._history = history

    def _is_normal(self, recipe: Recipe, inner: Attempter, most_loss: float) -> bool:
        with patched(self, '_is_testing', True):
            outcome = inner(replace(recipe, until=Until.BACKWARD))
        is_low = (outcome.loss or 0) < most_loss
        return outcome.status <= Status.OVERFLOW and not self._peers.highest(not is_low)[0]

    def _rewind(self, step: Transaction, recipe: Recipe, cause: str, since: int) -> Outcome:
        context, at, state = self._context, self._journal.iteration, self._kept.before(since)
        is_again = self._last_rewind is not None and at - self._last_rewind < _SOON
        is_hopeless = state is None or (is_again and self._halvings == _MOST_HALVINGS)
        context.save_step(is_last=is_hopeless)
        if state is not None:
            self._kept.go_back_to(state)
            self._history, self._accepted_level = History.from_state(state.history), 0
            context.drop_gradients()
        if state is None or is_hopeless:
            why = 'The host had no room for a state to rewind to.'
            if state is not None:
                why = (
                    f'It did so again after each rewind, even at {self._lr_scale:.2g} of the '
                    'learning rate. Look for a fault in the loss, in the scale of the inputs or '
                    "targets, or in the optimizer's eps."
                )
            message = f'Training stopped at iteration {at}, since it diverged: {cause}. {why}'
            raise context.stop('divergence', message, are_weights_good=state is not None)

        self._halvings += is_again
        self._last_rewind, self._trouble = at, []
        self._skip_limit = SkipLimit(_MOST_IN_A_ROW, max_share=0.5)
        self._counters['rewinds'] += 1
        message = (
            f'training diverged at iteration {at}: {cause}. The weights and the optimizer were '
            f'rewound to before iteration {state.iteration}, and go on with new batches.'
        )
        if is_again:
            message += (
                f' It has happened before, so the learning rate is now {self._lr_scale:.3g} of '
                'the one that the log shows.'
            )
        details: dict[str, Any] = dict(self._rate_details(), since=since, to=state.iteration)
        self._journal.record('divergence', 'rewind', message, exact=False, **details)
        return Outcome(recipe, Status.SPIKE)

    def _investigate(self, step: Transaction, spikes: list[Spike]) -> SpikeReport:
        samples, at = step.samples(), self._journal.iteration
        mark_bright(samples, self._history.largest_input)
        loss = next((spike for spike in spikes if spike.measure == 'loss'), None)
        is_explained, is_in_loss = self._peers.highest(any(s.flaws for s in samples), bool(loss))
        may_search = (
            self._searches < _FREE_SEARCHES or at - self._last_search >= _ITERATIONS_PER_SEARCH
        )
        if is_in_loss and not is_explained and may_search:
            self._searches, self._last_search = self._searches + 1, at
            limit = math.sqrt(loss.value * loss.usual) if loss else math.inf
            mark_lossy(samples, losses_alone(step), limit)
        report = SpikeReport(self._peers.gather(RankReport(spikes, samples)))
        step.blamed_rank = report.rank
        return report

    def _accept_or_stop(self, report: SpikeReport, excess: str) -> None:
        """Earlier weights had the same trouble, so the data or the loss has changed."""
        if report.flawed or any(spike.ratio > EXTREME for spike in report.spikes):
            message = (
                f'Training stopped, since {excess} were spikes. This looks like bad data: in the '
                f'last, {report.account()} Fix or filter such samples.'
            )
            raise self._context.stop('divergence', message, **report.details())
        self._history, self._has_seen_inputs = History(), False
        self._skip_limit = SkipLimit(_MOST_IN_A_ROW, max_share=0.5)
        message = (
            f'{excess} were spikes, though their samples look sound. The data or the loss seems '
            f'to have changed, so such steps are trained on from now on: {report.account()}'
        )
        self._journal.record('divergence', 'warn', message, **report.details())
