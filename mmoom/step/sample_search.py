"""Show which samples are at fault: the batch runs without them, and each of them fails again."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Callable, Iterable, NamedTuple, Sequence

from mmoom.batch.samples import Sample, kinds_of
from mmoom.distributed import traffic
from mmoom.step.context import RunContext
from mmoom.step.group_testing import GroupTest, Result, Verdict
from mmoom.step.lone_values import lone_values_allowed
from mmoom.step.recipe import Fault, Outcome, Recipe, Status
from mmoom.step.transaction import Transaction

# So many batches are skipped whole, as if the run had never seen them. Then only samples are.
WHOLE_SKIPS = 3
_MOST_REMEMBERED = 100_000


@dataclass
class Findings:
    """culprits: this rank's rows that fail again, with their faults. sound: those that pass.

    any_failed, any_passed: whether some rank has such rows.
    """

    culprits: dict[int, Fault] = field(default_factory=dict)
    sound: Sequence[int] = ()
    any_failed: bool = False
    any_passed: bool = False

    @property
    def is_proof(self) -> bool:
        return self.any_failed and self.any_passed


class _Question(NamedTuple):
    step: Transaction
    trial: Recipe
    is_the_fault: Callable[[Fault], bool]


class SampleSearch:
    """It lasts for the run. All ranks call `find` together."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._peers = context, context.peers
        self._failed_before: set[str] = set()
        self._harmless: set[str] = set()
        # The model's collectives spread one rank's fault, and may need batches of one size.
        self._may_be_coupled = self._peers.size > 1

    def note_failed(self, sample: Sample) -> bool:
        """Returns whether this sample is new."""
        is_new = sample.file not in self._failed_before
        if sample.is_named and len(self._failed_before) < _MOST_REMEMBERED:
            self._failed_before.add(sample.file)
        return is_new

    def note_sound(self, samples: Iterable[Sample]) -> None:
        self._harmless |= kinds_of(flaw for sample in samples for flaw in sample.flaws)

    def telling(self, flaws: Iterable[str]) -> list[str]:
        """A flaw explains nothing if samples that train well have it too."""
        return [flaw for flaw in flaws if not kinds_of([flaw]) & self._harmless]

    def suspects_among(self, samples: Sequence[Sample]) -> list[int]:
        return [
            row
            for row, sample in enumerate(samples)
            if self.telling(sample.flaws) or sample.file in self._failed_before
        ]

    def find(
        self,
        step: Transaction,
        trial: Recipe,
        is_the_fault: Callable[[Fault], bool],
        suspects: Sequence[int] = (),
    ) -> Findings:
        """`trial` has one part, and ends before the update. `suspects` are tried first."""
        peers, is_shared = self._peers, self._may_be_coupled
        trial = trial.within(functools.partial(lone_values_allowed, self._context.model))
        question = _Question(step, trial, is_the_fault)
        suspects = [row for row in suspects if row < step.work.batch.size]
        if not is_shared:
            found = self._search(question, suspects, is_shared=False)
            # If all of a rank's samples fail, the fault may be that rank's own.
            is_shared = (
                peers.size > 1 and peers.highest(bool(found.culprits) and not found.sound)[0] > 0
            )
        if is_shared:
            found = self._search_each_ranks(question, suspects)
        found.any_failed, found.any_passed = map(
            bool, peers.highest(bool(found.culprits), bool(found.sound))
        )
        return found

    def _search_each_ranks(self, question: _Question, suspects: Sequence[int]) -> Findings:
        """All ranks run the same samples, so it doesn't matter where a fault spreads to."""
        step, peers = question.step, self._peers
        own, found = step.work.batch, Findings()
        data = own.data if own.is_understood else None
        try:
            for rank, its_suspects in enumerate(peers.gather(suspects)):
                if (its := traffic.shared(peers, rank, data, self._context.device)) is not None:
                    step.use(own.holding(its))
                    result = self._search(question, its_suspects, is_shared=True)
                    found = result if rank == peers.rank else found
        finally:
            step.use(own)
        return found

    def _search(self, question: _Question, suspects: Sequence[int], is_shared: bool) -> Findings:
        step, trial, is_the_fault = question
        size, peers = step.work.batch.size, self._peers
        runs, faults = GroupTest(size).runs(suspects), {}
        rows, is_filled, verdict = next(runs), False, None
        # A rank that is done repeats its last run, since every attempt ends in a vote.
        while peers.highest(verdict is None)[0]:
            chosen = list(islice(cycle(rows), size) if is_filled else rows)
            outcome = self._attempt(step, trial, chosen if size > 1 else None)
            if verdict is not None:
                continue
            met = [one for one in outcome.faults if is_shared or one.rank == peers.rank]
            if fault := next(filter(is_the_fault, met), None):
                result, faults[rows] = Result.FAILED, fault
            else:
                result = _result_without_the_fault(met, is_shared or outcome.loss is not None)
            # Some models take only full batches.
            if is_filled := result is Result.UNCLEAR and len(chosen) < size:
                continue
            try:
                rows = runs.send(result)
            except StopIteration as end:
                verdict = end.value
        assert isinstance(verdict, Verdict)
        return Findings({row: faults[its] for row, its in verdict.culprits.items()}, verdict.sound)

    def _attempt(self, step: Transaction, trial: Recipe, rows: Sequence[int] | None) -> Outcome:
        sizes: list[int] = []
        recording = functools.partial(traffic.recorded, self._peers, sizes)
        outcome = step.attempt(
            replace(trial, parts=[replace(trial.parts[0], source=rows, context=recording)])
        )
        # FSDP averages gradients in a trial too, though not in every batch of a window.
        if self._peers.size > 1 and not outcome.status and not self._context.replicas.unreduced:
            self._may_be_coupled = bool(self._peers.highest(bool(sizes))[0])
        return outcome


def _result_without_the_fault(faults: Sequence[Fault], has_ended: bool) -> Result:
    worst = max((fault.status for fault in faults), default=Status.HEALTHY)
    if worst is Status.OUT_OF_MEMORY:
        return Result.NO_ROOM
    return Result.PASSED if has_ended and worst <= Status.SPIKE else Result.UNCLEAR
