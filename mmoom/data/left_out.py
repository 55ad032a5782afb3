"""Leave bad samples out of a step, name each once, and stop the run if they are too many."""

from __future__ import annotations

import math
from collections import Counter, deque
from typing import Mapping, Sequence

from mmoom.batch.samples import Sample, as_event, count_files
from mmoom.data import messages
from mmoom.data.short_batches import ShortBatches
from mmoom.step.context import RunContext
from mmoom.step.sample_search import SampleSearch
from mmoom.step.skip_limit import WINDOW, SkipLimit
from mmoom.step.transaction import Transaction

_MOST_UNNAMED = 20
_USUAL_SHARE = 0.05
# A damaged folder loses whole batches, but only a few.
_FEWEST_BATCHES = 20
# With small batches, WINDOW of them are too few to tell 3% from 10%.
_FEWEST_SAMPLES = 1000


class SampleLimit:
    """With no `max_share`, the share must be above the usual one by more than chance explains."""

    def __init__(self, max_share: float | None) -> None:
        self._max_share = max_share
        self._sizes: deque[int] = deque()
        self._lost: deque[int] = deque()
        self._seen = 0

    def begin(self, size: int) -> None:
        """A new iteration, with this many samples on all ranks together."""
        self._sizes.append(size)
        self._lost.append(0)
        self._seen += size
        while len(self._sizes) > WINDOW and self._seen - self._sizes[0] >= _FEWEST_SAMPLES:
            self._seen -= self._sizes.popleft()
            self._lost.popleft()

    def lose(self, count: int) -> None:
        self._lost[-1] += count

    def excess(self) -> str | None:
        """Which samples are too many, or None while the run may go on."""
        lost, seen = sum(self._lost), self._seen
        if self._max_share is not None:
            is_excess = lost > self._max_share * seen * max(1, WINDOW / len(self._sizes))
        else:
            is_spread = sum(map(bool, self._lost)) >= _FEWEST_BATCHES
            is_excess = is_spread and lost > _USUAL_SHARE * seen + 3 * math.sqrt(
                _USUAL_SHARE * seen
            )
        return f'{lost:,} of the last {seen:,} samples' if is_excess else None


class LeftOut:
    """`batches` counts the iterations that trained nothing, for any reason."""

    def __init__(
        self,
        context: RunContext,
        search: SampleSearch,
        max_consecutive: int,
        max_share: float | None,
    ) -> None:
        self.count = 0
        self.batches = SkipLimit(max_consecutive, max_share)
        self.samples = SampleLimit(max_share)
        self._context, self._journal, self._peers = context, context.journal, context.peers
        self._search, self._short = search, ShortBatches(context)
        self._files: Counter[str] = Counter()
        self._unnamed = 0

    def leave_out(
        self, step: Transaction, bad: Mapping[int, Sequence[str]], unloaded: Sequence[Sample] = ()
    ) -> bool:
        """All ranks call it together. Returns whether a batch remains to train on."""
        step.failure = None  # its cause is known, so it isn't worth saving for a replay
        batch, own = step.work.batch, [*unloaded, *_described(step, bad)]
        for sample in own:
            sample.rank = self._peers.rank
        samples = [sample for ones in self._peers.gather(own) for sample in ones]
        length, from_a_config = batch.contents().length, bool(batch.class_names())
        kept = [row for row in range(length) if row not in bad]
        goes_on = self._short.keep(step, kept, length, length + len(unloaded))
        self.count += len(samples)
        self.samples.lose(len(samples))
        if not goes_on:
            self.batches.add(lost=True)
        # A stop saves the weights from before this iteration, so it must not train first.
        self._stop_at_excess(samples, goes_on, from_a_config)
        self._record(samples, goes_on)
        return goes_on

    def summarise(self) -> None:
        if self.count:
            times = f'{self.count:,} times' if self.count > 1 else 'once'
            files = dict(self._files.most_common(20))
            message = f'a bad sample was left out {times}.'
            self._journal.record('data', 'summary', message, skipped=self.count, recurring=files)

    def _stop_at_excess(
        self, samples: Sequence[Sample], goes_on: bool, from_a_config: bool
    ) -> None:
        batches = None if goes_on else self.batches.excess()
        share = self._peers.gather(self.samples.excess())[0]  # ranks may differ in batch size
        if batches or share:
            why = f'{batches} had a bad sample or were skipped' if batches else f'{share} were bad'
            account = messages.account_of(samples, self._peers.size > 1)
            message = (
                f'Training stopped, since {why}. {account} '
                f'{messages.advice_on(samples, from_a_config)}'
            )
            message += f' {messages.TO_GO_ON}' * (not batches)
            raise self._context.stop('data', message, samples=as_event(samples))

    def _record(self, samples: Sequence[Sample], goes_on: bool) -> None:
        count_files(self._files, samples)
        action = 'leave_out' if goes_on else 'skip'
        self._journal.count_step(f'data/{action}')
        new = [sample for sample in samples if self._is_new(sample)]
        if not new:
            return
        count = f'{len(samples)} bad samples' if len(samples) > 1 else 'a bad sample'
        what = f'goes on without {count}' if goes_on else f'was skipped for {count}'
        account = messages.account_of(new, self._peers.size > 1, most=len(new))
        message = f'iteration {self._journal.iteration} {what}: {account}'
        if len(new) < len(samples):
            message += ' The rest were named before.'
        self._journal.record('data', action, message, samples=as_event(new), exact=False)

    def _is_new(self, sample: Sample) -> bool:
        if sample.is_named:
            return self._search.note_failed(sample)
        self._unnamed += 1
        return self._unnamed <= _MOST_UNNAMED


def _described(step: Transaction, bad: Mapping[int, Sequence[str]]) -> list[Sample]:
    """A batch that can't be split is described as one sample."""
    samples = (step.samples() if bad else []) or [Sample('the batch', is_named=False)]
    found: dict[int, Sample] = {}
    for row, flaws in bad.items():
        index = min(row, len(samples) - 1)
        earlier = found[index].flaws if index in found else []
        found[index] = samples[index]
        samples[index].flaws = list(dict.fromkeys([*earlier, *flaws]))
    return list(found.values())
