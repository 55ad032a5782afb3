"""Find the samples behind a non-finite step, and which of their flaws can be the cause."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from mmoom.batch.base import Part
from mmoom.batch.samples import Sample
from mmoom.nonfinite.messages import effect_of
from mmoom.step.recipe import Outcome, Status, Until
from mmoom.step.sample_search import Findings, SampleSearch
from mmoom.step.transaction import Transaction

# After so many searches in a row in which no sample ran well, the fault is not in the samples.
_MOST_IN_VAIN = 3


class Culprits:
    def __init__(self, search: SampleSearch) -> None:
        self._search = search
        self._in_vain, self._has_trained = 0, False

    def note_trained(self, step: Transaction) -> None:
        if not self._has_trained:  # only once, since looking waits for the device
            self._search.note_sound(step.samples())
        self._in_vain, self._has_trained = 0, True

    def blame(
        self, step: Transaction, failed: Outcome, samples: Sequence[Sample]
    ) -> dict[int, list[str]] | None:
        """Leave flaws only on the `samples` at fault. If others run, return this rank's rows."""
        found = Findings()
        if self._in_vain < _MOST_IN_VAIN:
            found = self._find(step, failed, self._search.suspects_among(samples))
            self._in_vain = 0 if found.any_passed else self._in_vain + 1
        bad = self._mark(found, samples)
        # A batch of one has no other sample to show it, but the earlier ones lacked its flaw.
        is_single = step.context.peers.size == len(samples) == 1 and step.work.batch.is_understood
        if is_single and self._has_trained and found.culprits and samples[0].flaws:
            return {0: samples[0].flaws}
        return bad

    def _find(self, step: Transaction, failed: Outcome, suspects: Sequence[int]) -> Findings:
        # Multiplying the loss by 0 removes an overflow, which a few samples meet sooner than all.
        is_scaled = failed.status is Status.OVERFLOW
        faults = (Status.NON_FINITE, Status.OVERFLOW) if is_scaled else (Status.NON_FINITE,)
        parts = [Part(weight=float(not is_scaled))]
        trial = replace(failed.recipe, parts=parts, until=Until.BACKWARD)
        return self._search.find(step, trial, lambda fault: fault.status in faults, suspects)

    def _mark(self, found: Findings, samples: Sequence[Sample]) -> dict[int, list[str]] | None:
        if found.is_proof:
            self._search.note_sound(one for row, one in enumerate(samples) if row in found.sound)
        flaws = [self._search.telling(sample.flaws) for sample in samples]
        # If all fail, a flaw that some of them lack is not the cause.
        do_all_have_one = not found.sound and all(flaws)
        for row, sample in enumerate(samples):
            if found.is_proof and row in found.culprits:
                sample.flaws = flaws[row] or [effect_of(found.culprits[row])]
            else:
                sample.flaws = flaws[row] if do_all_have_one else []
        if not found.is_proof:
            return None
        return {
            row: samples[row].flaws if row < len(samples) else [effect_of(fault)]
            for row, fault in found.culprits.items()
        }
