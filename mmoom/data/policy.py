"""The policy for bad data: train without the samples that are shown to be at fault."""

from __future__ import annotations

import functools
import logging
import traceback
from contextlib import nullcontext
from typing import ContextManager, Mapping, Sequence

import torch

from mmoom.batch.samples import Contents, Sample
from mmoom.data import complaints, messages
from mmoom.data.index_checks import IndexChecks
from mmoom.data.left_out import LeftOut
from mmoom.data.screen import Doubt, Screen, has_targets
from mmoom.step.context import RunContext
from mmoom.step.lone_values import lone_values_allowed
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Fault, Outcome, Recipe, Status, Until
from mmoom.step.sample_search import SampleSearch
from mmoom.step.transaction import Transaction

_STEPS_WITHOUT_TARGETS = 50
_ALL_BAD_BY_CHANCE = 3  # the largest batch of which that happens


class _HeldBack(Exception):
    """Ends an attempt before the batch reaches the model. The other ranks learn it by the vote."""


class DataPolicy(Policy, Monitor):
    """It goes outside the other policies that skip, and leaves out their `bad_rows`."""

    def __init__(self, context: RunContext, search: SampleSearch, left_out: LeftOut) -> None:
        self._context, self._journal, self._peers = context, context.journal, context.peers
        self._search, self._left_out = search, left_out
        self._allowing_one = functools.partial(lone_values_allowed, context.model)
        self._screen: Screen | None = None
        self._holds_back = self._is_lost = self._is_short = False
        self._error: Exception | None = None
        self._largest = self._steps = 0
        self._has_targets: bool | None = None
        self._has_masks = self._has_said_passed = False

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        contents, doubts = self._look_at(step)
        self._note_batch(contents)
        self._is_lost, self._holds_back = False, bool(doubts or contents.unloaded)
        unloaded, count = contents.unloaded, self._left_out.count
        del contents  # the targets would be held during the step
        try:
            if self._holds_back and self._peers.size == 1:
                outcome = Outcome(recipe, Status.BAD_DATA)
            else:
                outcome = inner(recipe)
            was_held, self._holds_back = self._holds_back, False
            if outcome.status is Status.BAD_DATA:
                is_held, is_incomplete = self._peers.highest(was_held, bool(unloaded))
                if is_incomplete and self._leave_out(step, {}, unloaded):
                    doubts = self._look_at(step)[1]
                if is_held and not self._is_lost:
                    self._test_doubts(step, doubts)
                if is_held and not self._is_lost:
                    step.failure, outcome = None, inner(recipe)
                outcome = self._without_bad_samples(step, recipe, inner, outcome, count)
        finally:
            self._error = None
        if not self._is_lost:
            self._left_out.batches.add(lost=not outcome.done)
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        return self

    def around_passes(self) -> ContextManager[None]:
        if self._holds_back:
            raise _HeldBack
        return nullcontext()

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
        return dict(bad_samples=self._left_out.count) if self._left_out.count else {}

    def summarise(self) -> None:
        if self._steps < _STEPS_WITHOUT_TARGETS:
            self._warn_if_no_targets()
        self._left_out.summarise()

    def _look_at(self, step: Transaction) -> tuple[Contents, list[Doubt]]:
        batch, contents, doubts = step.work.batch, Contents(1), []
        with self._journal.optional("check a batch's targets"):
            contents = batch.contents()
            self._screen = self._screen or Screen(self._context.model, batch.class_names())
            doubts = self._screen.doubts(contents.targets)
        return contents, doubts

    def _note_batch(self, contents: Contents) -> None:
        if not self._has_targets and self._steps < _STEPS_WITHOUT_TARGETS:
            with self._journal.optional("check a batch's targets"):
                found = has_targets(contents.targets)
                self._has_targets = self._has_targets if found is None else found
                self._has_masks |= any(one.mask is not None for one in contents.targets)
        size = contents.length + len(contents.unloaded)
        self._left_out.samples.begin(size * self._peers.size)
        self._largest = max(self._largest, size)
        self._is_short = contents.length == 1 < self._largest
        self._steps += 1
        if self._steps == _STEPS_WITHOUT_TARGETS:
            self._warn_if_no_targets()

    def _warn_if_no_targets(self) -> None:
        answer = (None, False, True).index(self._has_targets)
        if self._peers.highest(answer)[0] == 1:
            names = self._screen.class_names if self._screen else ()
            message = messages.no_targets(self._steps, names, self._has_masks)
            self._journal.record('data', 'warn', message, cause='no_targets')

    def _leave_out(
        self, step: Transaction, bad: Mapping[int, Sequence[str]], unloaded: Sequence[Sample] = ()
    ) -> bool:
        """Returns whether a batch remains to train on."""
        self._is_lost = not self._left_out.leave_out(step, bad, unloaded)
        self._is_short = step.work.batch.size == 1 < self._largest
        return not self._is_lost

    def _test_doubts(self, step: Transaction, doubts: Sequence[Doubt]) -> None:
        """A forward pass with checked indices decides. On CUDA, a bad one ruins the process."""
        if not self._peers.highest(bool(doubts))[0]:
            return
        trial = Recipe(until=Until.LOSS).within(IndexChecks)
        outcome = step.attempt(trial.within(self._allowing_one))
        if outcome.status is Status.OUT_OF_MEMORY:
            trial = trial.within(torch.no_grad)
            outcome = step.attempt(trial.within(self._allowing_one))
        if self._screen and outcome.status is Status.HEALTHY:
            self._say_passed(step, [one for one in doubts if not self._screen.has_passed(one)])
            self._screen.note_passed(doubts)
        if not any(map(_may_be_from_a_target, outcome.faults)):
            return
        size, suspects = step.work.batch.size, sorted({doubt.row for doubt in doubts})
        found = self._search.find(step, trial, _may_be_from_a_target, suspects)
        harmless = {doubt.kind for doubt in doubts if size > 1 and doubt.row in found.sound}
        is_an_index = all(complaints.may_be_about_a_target(one.text) for one in outcome.faults)
        bad: dict[int, list[str]] = {}
        for doubt in doubts if self._screen else ():
            has_failed = min(doubt.row, size - 1) in found.culprits
            # With no sample that passes, only an index error and earlier batches can speak.
            is_shown = has_failed if found.any_passed else is_an_index and self._is_telling(doubt)
            if is_shown and doubt.kind not in harmless:
                bad.setdefault(doubt.row, []).append(doubt.words)
        if self._screen:
            self._screen.note_failed([doubt for doubt in doubts if doubt.row in bad])
        # An error in a sample that has no such flaw is a bug, which the next attempt raises.
        if self._peers.highest(bool(bad))[0]:
            self._leave_out(step, bad)

    def _say_passed(self, step: Transaction, new: Sequence[Doubt]) -> None:
        """Some GPU kernels take any label, and treat an unknown one as background."""
        doubt = next((one for one in new if one.is_a_class), None)
        if doubt is not None and not self._has_said_passed:
            self._has_said_passed, samples = True, step.samples()
            name = samples[doubt.row].name if doubt.row < len(samples) else 'the batch'
            message = f'{name} has {doubt.words}. The model takes that, so it trains as usual.'
            self._journal.say(message, logging.WARNING)

    def _is_telling(self, doubt: Doubt) -> bool:
        assert self._screen is not None
        has_a_control = doubt.is_a_class or self._left_out.batches.ever_trained
        return has_a_control and not self._screen.has_passed(doubt)

    def _without_bad_samples(
        self, step: Transaction, recipe: Recipe, inner: Attempter, outcome: Outcome, count: int
    ) -> Outcome:
        """`count` samples had been left out before this step."""
        is_allowed = False
        while outcome.status is Status.BAD_DATA and not self._is_lost:
            bad = outcome.bad_rows
            if bad is None and complaints.is_about_a_lone_value(outcome.culprits[0].text):
                step.failure = None
                if is_allowed:  # its BatchNorm is not a module that we can reach
                    self._say_lone('skip', 'was skipped', count)
                    break
                recipe, is_allowed = recipe.within(self._allowing_one), True
            else:
                bad = self._rejected(step, outcome) if bad is None else bad
                if not self._leave_out(step, bad):
                    break
            self._error, outcome = None, inner(recipe)
        if is_allowed and outcome.done:
            what = 'was run again with the running statistics in those layers'
            self._say_lone('retry', what, count)
        return outcome

    def _rejected(self, step: Transaction, outcome: Outcome) -> dict[int, list[str]]:
        """An exception is the user's own, unless single samples are shown to cause it."""
        error, culprit, batch = self._error, outcome.culprits[0], step.work.batch
        trial = Recipe(until=Until.LOSS)
        found = self._search.find(step, trial, lambda one: complaints.is_about_a_sample(one.text))
        # With small batches, the samples that run may be those of earlier ones.
        is_small = batch.size <= _ALL_BAD_BY_CHANCE and batch.is_understood
        is_unclear = bool(found.culprits) and not batch.is_understood
        has_others, is_unclear_anywhere = self._peers.highest(
            is_small and self._left_out.batches.ever_trained, is_unclear
        )
        if not found.any_failed or not (found.any_passed or has_others) or is_unclear_anywhere:
            raise error or self._journal.stop(
                'error', f'rank {culprit.rank} failed: {culprit.text}'
            )
        texts = {row: fault.text[:200] for row, fault in found.culprits.items()}
        return {row: [f'a value that raised "{text}"'] for row, text in texts.items()}

    def _say_lone(self, action: str, what: str, count: int) -> None:
        message = (
            f"iteration {self._journal.iteration} had a single sample, which BatchNorm can't "
            f'normalise on a 1x1 map, so it {what}.'
        )
        advice = f' {messages.DROP_LAST}' * (self._left_out.count == count)
        self._journal.record('data', action, message + advice, cause='lone_sample', exact=False)


def _may_be_from_a_target(fault: Fault) -> bool:
    """Non-finite values have a policy of their own, unless they become an index."""
    is_an_error = fault.status in (Status.ERROR, Status.BAD_DATA)
    return is_an_error or complaints.may_be_about_a_target(fault.text)
