"""The policy for bad data: leave the sample out, name it, and know when to stop."""

from __future__ import annotations

import functools
import traceback
from collections import Counter
from typing import Callable, ContextManager, Sequence

import torch
from torch import nn

from mmoom.data import complaints, messages
from mmoom.data.index_checks import IndexChecks
from mmoom.data.screen import Flaw, Screen, has_targets
from mmoom.step.context import RunContext
from mmoom.step.policy import NOTHING, Attempter, Monitor, Policy
from mmoom.step.recipe import Fault, Outcome, Recipe, Status, Until
from mmoom.step.samples import Contents, Sample, as_event, listed
from mmoom.step.skip_limit import SkipLimit
from mmoom.step.transaction import Transaction

_STEPS_WITHOUT_TARGETS = 50
_MOST_FILES_COUNTED = 1000


class _HeldBack(Exception):
    """Ends an attempt before the batch reaches the model. The other ranks learn it by the vote."""


class DataPolicy(Policy, Monitor):
    """It goes outside the other policies that skip, so its limit counts their batches too.

    `allowing_one(model)` lets BatchNorm take a single value.
    """

    def __init__(
        self,
        context: RunContext,
        limit: SkipLimit,
        allowing_one: Callable[[nn.Module], ContextManager[None]],
    ) -> None:
        self._context, self._journal, self._peers = context, context.journal, context.peers
        self._limit = limit
        self._allowing_one = functools.partial(allowing_one, context.model)
        self._screen: Screen | None = None
        self._holds_back = self._is_lost = self._is_short = False
        self._error: Exception | None = None
        self._largest = self._steps = self._left_out = 0
        self._has_targets: bool | None = None
        self._has_masks = False
        self._files: Counter[str] = Counter()

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        contents, flaws = self._look_at(step)
        self._is_lost, self._holds_back = False, bool(flaws or contents.unloaded)
        try:
            if self._holds_back and self._peers.size == 1:
                outcome = Outcome(recipe, Status.BAD_DATA)
            else:
                outcome = inner(recipe)
            was_held, self._holds_back = self._holds_back, False
            if outcome.status is Status.BAD_DATA:
                if self._peers.highest(was_held)[0]:
                    bad = self._confirmed(step, flaws)
                    if not self._leave_out(step, bad, contents):
                        return outcome
                    outcome = inner(recipe)
                outcome = self._answer_complaints(step, recipe, inner, outcome)
        finally:
            self._error = None
        if not self._is_lost:
            self._limit.add(lost=not outcome.done)
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        return self

    def around_passes(self) -> ContextManager[None]:
        if self._holds_back:
            raise _HeldBack
        return NOTHING

    def on_error(self, error: Exception) -> Fault | None:
        if isinstance(error, _HeldBack):
            return Fault(Status.BAD_DATA, text='a bad sample')
        text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ''
        is_lone = self._is_short and complaints.is_about_a_lone_value(text)
        if not is_lone and not complaints.is_about_a_sample(text):
            return None
        self._error = error
        return Fault(Status.BAD_DATA)

    def counters(self) -> dict[str, int]:
        return dict(bad_samples=self._left_out) if self._left_out else {}

    def summarise(self) -> None:
        if self._steps < _STEPS_WITHOUT_TARGETS:
            self._warn_if_no_targets()
        if self._left_out:
            files = dict(self._files.most_common(20))
            times = f'{self._left_out} times' if self._left_out > 1 else 'once'
            message = f'a bad sample was left out {times}.'
            message += f' The files: {listed(list(self._files), most=20)}.' * bool(files)
            self._journal.record(
                'data', 'summary', message, skipped=self._left_out, recurring=files
            )

    def _look_at(self, step: Transaction) -> tuple[Contents, list[Flaw]]:
        batch, contents, flaws = step.work.batch, Contents(1), []
        with self._journal.optional("check a batch's targets"):
            contents = batch.contents()
            self._screen = self._screen or Screen(self._context.model, batch.class_names())
            flaws = self._screen.flaws(contents.targets)
            if not self._has_targets and self._steps < _STEPS_WITHOUT_TARGETS:
                found = has_targets(contents.targets)
                self._has_targets = self._has_targets if found is None else found
                self._has_masks |= any(one.mask is not None for one in contents.targets)
        self._largest = max(self._largest, contents.length + len(contents.unloaded))
        self._is_short = contents.length == 1 < self._largest
        self._steps += 1
        if self._steps == _STEPS_WITHOUT_TARGETS:
            self._warn_if_no_targets()
        # Only flaws need the targets later. Each object held makes Python collect garbage sooner.
        return contents if flaws else contents._replace(targets=()), flaws

    def _warn_if_no_targets(self) -> None:
        answer = (None, False, True).index(self._has_targets)
        if self._peers.highest(answer)[0] == 1:
            names = self._screen.class_names if self._screen else ()
            message = messages.no_targets(self._steps, names, self._has_masks)
            self._journal.record('data', 'warn', message, cause='no_targets')

    def _confirmed(self, step: Transaction, flaws: list[Flaw]) -> dict[int, list[str]]:
        """The flaws of each bad row. If all are doubtful, a checked forward pass decides."""
        is_certain, is_flawed = self._peers.highest(any(f.is_certain for f in flaws), bool(flaws))
        if is_flawed and not is_certain:
            trial = Recipe(until=Until.LOSS).within(self._allowing_one)
            outcome = step.attempt(trial.within(IndexChecks().applied))
            if outcome.status is Status.OUT_OF_MEMORY:
                outcome = step.attempt(trial.within(torch.no_grad).within(IndexChecks().applied))
            failed = any(complaints.may_be_about_a_target(one.text) for one in outcome.faults)
            if self._screen and (failed or outcome.status is Status.HEALTHY):
                self._screen.note_trial(flaws, failed)
            flaws = flaws if failed else []
        rows: dict[int, list[str]] = {}
        for flaw in flaws:
            rows.setdefault(flaw.row, []).append(flaw.words)
        return rows

    def _answer_complaints(
        self, step: Transaction, recipe: Recipe, inner: Attempter, outcome: Outcome
    ) -> Outcome:
        """An exception is the user's own, unless single samples are shown to cause it."""
        is_allowed = False
        while outcome.status is Status.BAD_DATA:
            error, culprit = self._error, outcome.culprits[0]
            if complaints.is_about_a_lone_value(culprit.text):
                step.failure = None
                if is_allowed:  # its BatchNorm is not a module that we can reach
                    self._say_lone('skip', 'was skipped')
                    break
                recipe, is_allowed = recipe.within(self._allowing_one), True
            else:
                has_trained = self._limit.ever_trained
                rejected = complaints.rejected_alone(step, self._allowing_one, has_trained)
                if rejected is None:
                    failure = f'rank {culprit.rank} failed: {culprit.text}'
                    raise error or self._journal.stop('error', failure)
                bad = {row: [messages.rejected_with(text)] for row, text in rejected.items()}
                if not self._leave_out(step, bad, Contents(step.work.batch.size)):
                    break
            self._error, outcome = None, inner(recipe)
        if is_allowed and outcome.done:
            self._say_lone('retry', 'was run again with the running statistics in those layers')
        return outcome

    def _say_lone(self, action: str, what: str) -> None:
        message = (
            f"iteration {self._journal.iteration} had a single sample, which BatchNorm can't "
            f'normalise on a 1x1 map, so it {what}.'
        )
        advice = '' if self._is_lost else f' {messages.DROP_LAST}'
        self._journal.record('data', action, message + advice, exact=False)

    def _leave_out(self, step: Transaction, bad: dict[int, list[str]], contents: Contents) -> bool:
        """Record the bad samples of all ranks. Returns whether a batch remains to train on."""
        step.failure = None  # its cause is known, so it isn't worth saving for a replay
        batch, own = step.work.batch, [*contents.unloaded, *_described(step, bad)]
        for sample in own:
            sample.rank = self._peers.rank
        samples = [sample for ones in self._peers.gather(own) for sample in ones]
        if not samples:
            return True
        kept = [row for row in range(contents.length) if row not in bad]
        has_rows = not bad or batch.size == contents.length >= len(contents.targets)
        # Ranks skip together, since collectives in the model may need batches of one size.
        goes_on = bool(kept) and has_rows and self._peers.size == 1
        self._record(samples, goes_on, from_a_config=bool(batch.class_names()))
        if goes_on and bad:
            step.keep_only(kept)
        self._is_short = len(kept) == 1
        return goes_on

    def _record(self, samples: Sequence[Sample], goes_on: bool, from_a_config: bool) -> None:
        self._left_out += len(samples)
        self._files.update(sample.file for sample in samples if sample.is_named)
        if len(self._files) > 2 * _MOST_FILES_COUNTED:
            self._files = Counter(dict(self._files.most_common(_MOST_FILES_COUNTED)))
        if not self._is_lost:
            self._is_lost = True
            self._limit.add(lost=True)
        account, details = messages.account_of(samples, self._peers.size > 1), as_event(samples)
        # A stop saves the weights from before this iteration, so it must not train first.
        if excess := self._limit.excess():
            message = (
                f'Training stopped, since {excess} had a bad sample or were skipped. {account} '
                f'{messages.advice_on(samples, from_a_config)}'
            )
            raise self._context.stop('data', message, samples=details)
        count = f'{len(samples)} bad samples' if len(samples) > 1 else 'a bad sample'
        what = f'goes on without {count}' if goes_on else f'was skipped for {count}'
        message = f'iteration {self._journal.iteration} {what}: {account}'
        action = 'leave_out' if goes_on else 'skip'
        self._journal.record('data', action, message, samples=details, exact=False)


def _described(step: Transaction, bad: dict[int, list[str]]) -> list[Sample]:
    """A batch that can't be split is described as one sample."""
    samples = (step.samples() if bad else []) or [Sample('the batch')]
    found = {}
    for row, flaws in bad.items():
        index = min(row, len(samples) - 1)
        found[index] = samples[index]
        samples[index].flaws = list(dict.fromkeys([*samples[index].flaws, *flaws]))
    return list(found.values())
