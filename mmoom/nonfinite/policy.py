"""The policy for non-finite steps: retry in fp32, skip, explain, and know when to stop."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import Any, Protocol

from mmoom.batch.samples import Sample, count_files
from mmoom.memory.allocation_errors import with_second_try
from mmoom.nonfinite.checks import BufferCheck, Clues, NonFiniteMonitor, non_finite_weights
from mmoom.nonfinite.culprits import Culprits
from mmoom.nonfinite.exceptions import FiniteStandIns
from mmoom.nonfinite.first_bad_module import Origin, Probe
from mmoom.nonfinite.grad_scaler import ScalerWatch
from mmoom.nonfinite.messages import FaultReport, RankReport, on_divergence
from mmoom.step.context import RunContext
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Outcome, Recipe, Status, Until
from mmoom.step.sample_search import WHOLE_SKIPS, SampleSearch
from mmoom.step.skip_limit import SkipLimit
from mmoom.step.transaction import Transaction
from mmoom.utils.text import listed

# Finding the first bad module takes another pass. These limits keep that to 1% more work.
_FREE_PROBES = 5
_ITERATIONS_PER_PROBE = 100
_NON_FINITE = (Status.OVERFLOW, Status.NON_FINITE)


@dataclass(frozen=True)
class SkipOptions:
    max_consecutive: int = 20
    max_share: float | None = None

    def __post_init__(self) -> None:
        if type(self.max_consecutive) is not int or self.max_consecutive < 1:
            raise ValueError(
                f'max_consecutive must be a whole number from 1 up, not {self.max_consecutive!r}.'
            )
        share = self.max_share
        if share is not None and (type(share) not in (int, float) or not 0 <= share <= 1):
            raise ValueError(f'max_share must be a fraction from 0 to 1, not {share!r}.')


class Spikes(Protocol):
    """What is known of the finite steps that came before."""

    can_rewind: bool

    def agreed_doubt(self) -> str | None:
        """Why the weights may be spoiled. All ranks ask together."""


class NonFinitePolicy(Policy):
    key = 'skips'

    def __init__(
        self, context: RunContext, options: SkipOptions, search: SampleSearch, spikes: Spikes
    ) -> None:
        self._search, self._culprits = search, Culprits(search)
        self._skip_limit = SkipLimit(options.max_consecutive, options.max_share)
        self._context, self._spikes = context, spikes
        self._journal = context.journal
        self._buffers = BufferCheck(context)
        self._clues = Clues()
        self._files: Counter[str] = Counter()
        self._had_flaws: deque[bool] = deque(maxlen=options.max_consecutive)
        self._probes, self._last_probe = 0, 0
        self._last_origin: Origin | None = None
        self._scaler = ScalerWatch(context, options.max_consecutive)
        self._stop_if_weights_are_bad(
            'loaded_weights',
            'before training starts. Load an earlier checkpoint: skipping batches cannot fix them.',
        )

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        self._clues = Clues()
        outcome = inner(recipe)
        self._raise_unless_proven(step, outcome)
        if outcome.status is Status.OVERFLOW and not outcome.done:
            # Multiplying the loss by 0 removes an overflow. A true NaN stays, at any loss scale.
            parts = [replace(part, weight=0.0) for part in outcome.recipe.parts]
            trial = step.attempt(replace(outcome.recipe, parts=parts, until=Until.BACKWARD))
            if trial.status not in _NON_FINITE:
                self._scaler.before_overflow()
                outcome = inner(replace(recipe, tolerated=Status.OVERFLOW))
                self._raise_unless_proven(step, outcome)
        if outcome.done:
            self._skip_limit.add(lost=False)
            step.after_update(lambda: self._scaler.after(outcome))
            self._culprits.note_trained(step)
        elif outcome.status in _NON_FINITE:
            return self._recover(step, recipe, inner, outcome)
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        return NonFiniteMonitor(
            step.context, step.gradient_norm, self._buffers, recipe.full_precision, self._clues
        )

    def counters(self) -> dict[str, int]:
        return dict(skipped_batches=self._skip_limit.total) if self._skip_limit.total else {}

    def summarise(self) -> None:
        if not self._skip_limit.total:
            return
        recurring = {file: count for file, count in self._files.most_common(20) if count > 1}
        batches = 'batches were' if self._skip_limit.total > 1 else 'batch was'
        message = f'{self._skip_limit.total} non-finite {batches} skipped in all.'
        if recurring:
            files = listed([f'{file} ({count} times)' for file, count in recurring.items()])
            message += f' These samples recur: {files}.'
        self._journal.record(
            'non_finite', 'summary', message, skipped=self._skip_limit.total, recurring=recurring
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(total=self._skip_limit.total, files=dict(self._files))

    def load_state_dict(self, state: dict[str, Any], version: int) -> None:
        self._skip_limit.total, self._files = state['total'], Counter(state['files'])

    def _raise_unless_proven(self, step: Transaction, failed: Outcome) -> None:
        """An exception is the user's own, unless it goes away with the non-finite values."""
        if failed.status is not Status.NON_FINITE:
            return
        if not (raised := [fault for fault in failed.culprits if fault.where == 'exception']):
            return
        error, self._clues.suspect = self._clues.suspect, None
        stand_ins, again = FiniteStandIns(), replace(failed.recipe, until=Until.BACKWARD)
        is_proven = _runs_through(step, again.within(lambda: stand_ins))
        # An error that comes only once goes away too. It is no proof, unless the NaN went with it.
        if is_proven and self._context.peers.highest(stand_ins.has_met_any)[0]:
            is_proven = not _runs_through(step, again)
        self._clues.suspect = None
        if not is_proven:
            message = f'rank {raised[0].rank} failed: {raised[0].text}'
            raise error or self._journal.stop('error', message)

    def _recover(
        self, step: Transaction, recipe: Recipe, inner: Attempter, failed: Outcome
    ) -> Outcome:
        self._stop_if_weights_are_bad(
            'updated_weights',
            'although the gradients of each update were finite. The learning rate may be too '
            f"high, or the optimizer's eps too small. {self._advice()}",
        )
        origin, samples, at = self._origin_of(step, failed), step.samples(), self._journal.iteration
        last, in_fp32 = failed, ''
        if self._context.peers.highest(self._clues.used_autocast)[0]:
            retried = inner(replace(recipe, full_precision=True))
            if retried.done:
                self._skip_limit.add(lost=False)
                step.after_update(lambda: self._scaler.after(retried))
                for sample in samples:
                    sample.flaws = self._search.telling(sample.flaws)
                report = self._report(failed, samples, origin)
                message = (
                    f'iteration {at} was run again in fp32, since in half precision '
                    f'{report.account()}'
                )
                self._journal.record('non_finite', 'retry_fp32', message, **report.details())
                return retried
            last = retried if retried.status in _NON_FINITE else failed
            if retried.status is Status.SPIKE:
                harm = 'was a spike'
                if any(fault.where == 'variance' for fault in retried.culprits):
                    harm = "would have ruined BatchNorm's statistics"
                in_fp32 = f' In fp32 the step was finite, but {harm}.'

        bad = self._culprits.blame(step, last, samples)
        self._clues.suspect = None
        if bad is not None and self._skip_limit.total >= WHOLE_SKIPS:
            return Outcome(recipe, Status.BAD_DATA, bad_rows=bad)
        report = self._report(failed, samples, origin)
        failed.blamed_rank, account = report.ranks[0], report.account() + in_fp32
        self._skip_limit.add(lost=True)
        self._had_flaws.append(bool(report.flawed))
        count_files(self._files, report.suspects)
        may_be_chance = self._skip_limit.in_a_row > 1 and not report.flawed
        message = f'iteration {at} was skipped: {account}'
        step.record_skip('non_finite', message, may_be_chance, **report.details())
        if excess := self._skip_limit.excess():
            is_data = sum(self._had_flaws) * 2 >= len(self._had_flaws)
            message = (
                f'Training stopped, since {excess} were non-finite. {self._diagnosis(is_data)}'
            )
            cause = (
                'data' if is_data else 'divergence' if self._skip_limit.ever_trained else 'model'
            )
            raise self._context.stop(
                'non_finite', message, is_data, cause=cause, **report.details()
            )
        return failed

    def _origin_of(self, step: Transaction, failed: Outcome) -> Origin | None:
        at = self._journal.iteration
        if self._probes >= _FREE_PROBES and at - self._last_probe < _ITERATIONS_PER_PROBE:
            return None
        self._probes, self._last_probe = self._probes + 1, at
        probe = Probe(self._context.model)
        again = replace(failed.recipe, until=Until.BACKWARD).within(probe.attached)
        return probe.origin if step.attempt(again).status <= Status.NON_FINITE else None

    def _report(self, failed: Outcome, samples: list[Sample], origin: Origin | None) -> FaultReport:
        rank = self._context.peers.rank
        fault = next((fault for fault in failed.faults if fault.rank == rank), None)
        report = FaultReport(self._context.peers.gather(RankReport(fault, samples, origin)))
        self._last_origin = report.origin or self._last_origin
        return report

    def _diagnosis(self, is_data: bool) -> str:
        if is_data:
            files = listed([file for file, _ in self._files.most_common(5)]) or 'those above'
            return (
                f'This looks like bad data: most of them held a flawed sample, such as {files}. '
                'Fix or filter those samples, or the transform that damages them.'
            )
        where = f' {self._last_origin.sentence}' if self._last_origin else ''
        if not self._skip_limit.ever_trained:
            return (
                'No batch has trained, and the samples look sound, so this looks like a fault in '
                f'the model, the loss or the loaded weights.{where}'
            )
        if doubt := self._spikes.agreed_doubt():
            return f'This looks like divergence, which began earlier. {doubt} {self._advice()}'
        return f'The samples look sound, so this looks like divergence.{where} {self._advice()}'

    def _advice(self) -> str:
        return on_divergence(self._spikes.can_rewind, self._journal.has_config)

    def _stop_if_weights_are_bad(self, cause: str, when: str) -> None:
        context = self._context
        names = with_second_try(lambda: non_finite_weights(context.model, context.device))
        if context.peers.highest(len(names))[0]:
            names = next(filter(None, context.peers.gather(names)))
            message = f'The weights {listed(names, most=3)} are non-finite {when}'
            if doubt := self._spikes.agreed_doubt():
                message += f'\n{doubt}'
            raise self._journal.stop('non_finite', message, where='weights', cause=cause)


def _runs_through(step: Transaction, recipe: Recipe) -> bool:
    outcome = step.attempt(recipe)
    if outcome.status is Status.OUT_OF_MEMORY:
        outcome = step.attempt(recipe)
    return all(fault.where != 'exception' for fault in outcome.faults)
