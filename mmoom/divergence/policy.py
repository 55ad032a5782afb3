"""The policy for spikes and divergence. A suspect step trains unless evidence is against it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from mmoom.batch.samples import Sample
from mmoom.divergence.history import FEWEST, History, Spike
from mmoom.divergence.messages import RankReport, SpikeReport
from mmoom.divergence.monitor import MEASURES
from mmoom.divergence.rewinds import Divergence, Logs, Rewinds
from mmoom.divergence.trials import Trials
from mmoom.divergence.watch import SpikeWatch
from mmoom.step.context import RunContext
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter
from mmoom.step.recipe import Outcome, Recipe, Status, Until
from mmoom.step.sample_search import WHOLE_SKIPS, SampleSearch
from mmoom.step.skip_limit import SkipLimit
from mmoom.step.transaction import Transaction
from mmoom.utils.patching import patched

# After this many faults in a row, the run is rewound if earlier weights have no such trouble.
_STREAK = 3
_MOST_IN_A_ROW = 20
_MOST_NOTES = 5
_ITERATIONS_PER_SHARING = 100


@dataclass(frozen=True)
class DivergenceOptions:
    lr_scale: float = 1.0

    def __post_init__(self) -> None:
        if type(self.lr_scale) not in (int, float) or not 0 < self.lr_scale < math.inf:
            raise ValueError(f'lr_scale must be a number above 0, not {self.lr_scale!r}.')


class DivergencePolicy(SpikeWatch):
    """After a rewind the outcome is SPIKE, so that no other policy runs the batch again."""

    key = 'divergence'
    can_rewind = True

    def __init__(
        self, context: RunContext, options: DivergenceOptions, search: SampleSearch, logs: Logs
    ) -> None:
        super().__init__(context)
        self._journal, self._peers = context.journal, context.peers
        self._options, self._search, self._logs = options, search, logs
        self._rewinds = Rewinds(context, options.lr_scale, logs)
        self._skip_limit = SkipLimit(_MOST_IN_A_ROW)
        self._counters: Counter[str] = Counter()
        self._trouble: list[int] = []  # the iterations of the present streak of faults
        self._everyones: list[dict[str, Any]] = []  # each rank's history, as last shared
        self._notes = 0
        self._is_testing = self._is_cleared = self._has_started = self._makes_no_trials = False

    def _judge(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        trials = Trials(step, recipe, inner)
        self._logs.lr_scale = self._rewinds.lr_scale
        if not step.has_failed and (divergence := self._before_step(trials)):
            rewound = self._rewind(recipe, divergence)
            if divergence.before_spike is None:
                return rewound
            step.start_anew()
        outcome = inner(recipe)
        if outcome.status is Status.SPIKE and not recipe.full_precision:
            outcome = self._judge_spike(step, recipe, inner, trials, outcome)
        elif outcome.status is Status.NON_FINITE and self._is_new_trouble():
            self._rewinds.look_for_edits()
            if cause := self._rewinds.non_finite_weights():
                return self._rewind(recipe, Divergence(cause, self._trouble[0]))
            if len(self._trouble) % _STREAK == 0 and self._are_weights_at_fault(trials):
                return self._rewind(recipe, self._streak())
        if outcome.done:
            self._trouble = []
            self._skip_limit.add(lost=False)
            self._note_trained_step()
            step.after_update(lambda: self._rewinds.after_commit(self._history, outcome.updated))
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor | None:
        is_real = recipe.until is Until.UPDATE
        if not is_real and not self._is_testing:
            return None
        monitor = self._watch(step, () if self._is_cleared else MEASURES)
        monitor.needs_a_flaw = self._makes_no_trials and not recipe.is_internal
        if is_real and (step.work.closes_window or self._context.has_several_optimizers):
            monitor.also = self._rewinds.edits.check
        if self._rewinds.lr_scale != 1:
            monitor.update_context = self._rewinds.scaled_rate
        return monitor

    def counters(self) -> dict[str, int]:
        return dict(self._counters)

    def summarise(self) -> None:
        if counters := self.counters():
            scale = self._rewinds.lr_scale
            counts = ', '.join(f'{name.replace("_", " ")}: {n}' for name, n in counters.items())
            rate = f' The learning rate ended at {scale:.3g} of the configured one.'
            message = f'{counts}.{rate * bool(self._rewinds.halvings)}'
            self._journal.record('divergence', 'summary', message, lr_scale=scale, **counters)

    def state_dict(self) -> dict[str, Any]:
        ranks = dict(rank=self._peers.rank, ranks=self._everyones) if self._peers.size > 1 else {}
        return dict(
            history=self._history.state_dict(),
            halvings=self._rewinds.halvings,
            last_rewind=self._rewinds.last_rewind,
            counters=self.counters(),
            **ranks,
        )

    def load_state_dict(self, state: dict[str, Any], version: int) -> None:
        rank, self._everyones = self._peers.rank, list(state.get('ranks', ()))
        own = (
            [state['history']] if state.get('rank', 0) == rank else self._everyones[rank : rank + 1]
        )
        self._history = History.from_state(own[0]) if own else History()
        self._rewinds = Rewinds(self._context, self._options.lr_scale, self._logs)
        self._rewinds.halvings, self._rewinds.last_rewind = state['halvings'], state['last_rewind']
        self._counters, self._trouble = Counter(state['counters']), []
        self._has_started = self._has_seen_inputs = False

    def _before_step(self, trials: Trials) -> Divergence | None:
        at, rewinds = self._journal.iteration, self._rewinds
        if not self._has_started and rewinds.lr_scale != 1:
            message = f'the learning rate is {rewinds.lr_scale:.3g} of the configured one.'
            self._journal.record(
                'divergence', 'scale', message, exact=False, **rewinds.rate_details()
            )
        if not self._has_started:
            # A trial would take an iterator's items, and so change a healthy run. Where several
            # optimizers play against each other, a loss doesn't say whether an update did harm.
            context = self._context
            is_unfit = context.has_several_optimizers or bool(context.state.model.iterators())
            self._makes_no_trials = self._peers.highest(is_unfit)[0] > 0
        self._has_started = True
        # Only one rank saves a checkpoint, and it can't ask the others then.
        interval = FEWEST if at < _ITERATIONS_PER_SHARING else _ITERATIONS_PER_SHARING
        if self._peers.size > 1 and at % interval == 0:
            self._everyones = self._peers.gather(self._history.state_dict(FEWEST))
        return rewinds.before_step(
            self._history, None if self._makes_no_trials else trials, is_calm=not self._trouble
        )

    def _judge_spike(
        self, step: Transaction, recipe: Recipe, inner: Attempter, trials: Trials, failed: Outcome
    ) -> Outcome:
        spikes, samples = self._monitor.spikes if self._monitor else [], step.samples()
        is_flawed = self._peers.highest(self._history.mark_bright(samples))[0]
        harm = None
        if not is_flawed:
            self._rewinds.look_for_edits()
            harm = trials.harm_of_update(self._rewinds.kept.before(self._journal.iteration))
            self._rewinds.edits.note_restored()
            if harm is None:
                self._accept(step, spikes, samples)
                with patched(self, '_is_cleared', True):
                    return inner(recipe)
            self._is_new_trouble()
            if not self._are_weights_at_fault(trials):
                is_flawed = self._mark_culprits(step, samples)
            elif len(self._trouble) >= _STREAK:
                return self._rewind(recipe, self._streak())
        if is_flawed and self._counters['skipped_spikes'] >= WHOLE_SKIPS:
            bad = {row: sample.flaws for row, sample in enumerate(samples) if sample.flaws}
            return Outcome(recipe, Status.BAD_DATA, bad_rows=bad)
        report = self._report(spikes, samples)
        failed.blamed_rank = report.rank
        self._skip(step, report, harm)
        return Outcome(recipe, Status.SPIKE)

    def _accept(self, step: Transaction, spikes: list[Spike], samples: list[Sample]) -> None:
        step.failure = None
        history = self._history
        history.largest_input = max([history.largest_input, *(one.largest for one in samples)])
        if self._notes < _MOST_NOTES:
            self._notes, report = self._notes + 1, self._report(spikes, [])
            self._journal.say(
                f'iteration {self._journal.iteration} stands out, but its update showed no harm in '
                f'a trial, so it trains as usual: {report.account()}'
            )
        self._rewinds.before_training_on_a_spike(history)

    def _skip(self, step: Transaction, report: SpikeReport, harm: str | None) -> None:
        account = report.account(harm or '')
        self._skip_limit.add(lost=True)
        if excess := self._skip_limit.excess():
            rate = "DivergenceHook's lr_scale" if self._journal.has_config else 'the learning rate'
            message = (
                f'Training stopped, since {excess} were spikes. In the last, {account} Look at the '
                f'scale of the inputs, the targets and the loss, or lower {rate}.'
            )
            raise self._context.stop('divergence', message, **report.details())
        self._counters['skipped_spikes'] += 1
        message = f'iteration {self._journal.iteration} was skipped as a spike: {account}'
        may_be_chance = len(self._trouble) > 1 and not report.flawed
        step.record_skip('divergence', message, may_be_chance, **report.details())

    def _report(self, spikes: list[Spike], samples: list[Sample]) -> SpikeReport:
        return SpikeReport(self._peers.gather(RankReport(spikes, samples)))

    def _is_new_trouble(self) -> bool:
        is_new = self._journal.iteration not in self._trouble
        self._trouble += [self._journal.iteration] * is_new
        return is_new

    def _streak(self) -> Divergence:
        cause = f'{len(self._trouble)} batches in a row were harmful spikes or non-finite'
        return Divergence(cause, self._trouble[0])

    def _are_weights_at_fault(self, trials: Trials) -> bool:
        """They are, if earlier ones have no trouble with this batch."""
        if (state := self._rewinds.kept.before(self._trouble[0])) is None:
            return False
        earlier = History.from_state(state.history)
        history = earlier if earlier.is_settled else self._history
        as_then, testing = patched(self, '_history', history), patched(self, '_is_testing', True)
        with as_then, testing:
            status = trials.status_with(state)
        return status is not None and status <= Status.OVERFLOW

    def _mark_culprits(self, step: Transaction, samples: list[Sample]) -> bool:
        """Those without which the batch is no spike."""
        trial, suspects = Recipe(until=Until.BACKWARD), self._search.suspects_among(samples)
        with patched(self, '_is_testing', True):
            found = self._search.find(step, trial, lambda one: one.status is Status.SPIKE, suspects)
        for row in found.culprits if found.is_proof else ():
            for sample in samples[row : row + 1]:
                sample.flaws = ['values whose update ruins the model']
        return found.is_proof and bool(self._peers.highest(any(one.flaws for one in samples))[0])

    def _rewind(self, recipe: Recipe, divergence: Divergence) -> Outcome:
        self._history = self._rewinds.rewind(divergence)
        self._trouble, self._skip_limit = [], SkipLimit(_MOST_IN_A_ROW)
        self._counters['rewinds'] += 1
        return Outcome(recipe, Status.SPIKE)
