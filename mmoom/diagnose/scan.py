"""Go through a log once, and explain the failure that ended it."""

from __future__ import annotations

import math
import re
from typing import Iterator, TextIO

from mmoom.diagnose.allocator import ANCHORS, read_message
from mmoom.diagnose.failure import Failure
from mmoom.diagnose.findings import Diagnosis, Finding
from mmoom.diagnose.loss_curves import LossCurves
from mmoom.diagnose.losses import FINITE_LOSS, NON_FINITE_LOSS, NON_FINITE_NORM, Loss, LossReader
from mmoom.diagnose.own_hooks import (
    callbacks_in,
    for_a_user_of,
    hooks_in,
    refusals_in,
    with_callback,
)
from mmoom.diagnose.signatures import SIGNATURES
from mmoom.diagnose.signatures.base import Rank, Signature
from mmoom.diagnose.signatures.exceptions import EXCEPTION, Raised
from mmoom.diagnose.signatures.own import LEAK_WARNING
from mmoom.diagnose.text import Site, Window, windows

_MAX_DEVICES = 64
_EXCEPT_CLAUSE = re.compile(r'\bexcept [\w.]*$')
_PROGRESS = re.compile(r'(?:Epoch|Iter)\((?:train|val|test)\)')
_CAN_BE_A_LEAK = {'batch-too-large', 'process-cap', 'host-memory', 'shared-memory'}


class Scan:
    """Holds two failures at most, so memory doesn't grow with the log."""

    def __init__(self, stream: TextIO) -> None:
        self.failure = Failure()
        self._current = Failure()
        self._earlier: Failure | None = None
        self._bad_norm = False
        self._loss_reader, self._curves = LossReader(), LossCurves()
        self._hooks: set[str] = set()  # in use or of no use, so never to be advised
        self._callbacks: set[str] = set()
        self._wait: list[Finding] = []
        # What the run survived, but which may explain its end.
        self._warnings: dict[Signature, list[Finding]] = {}
        for window in windows(stream):
            self._read(window)
        self._training_continued = self.failure.is_first_hand and not self._current.is_first_hand
        self._end_failure(is_last=True)

    def diagnosis(self) -> Diagnosis:
        findings = self._findings()
        notes = []
        if self._training_continued:
            notes.append('The log goes on with a finite loss after this.')
        earlier = self._earlier.findings() if self._earlier else []
        causes = Diagnosis((*earlier, *self._warnings_of(Rank.OWN_WARNING))).causes
        if others := [cause for cause in causes if cause not in Diagnosis(findings).causes]:
            notes.append(f'Earlier in the log, training went on after: {", ".join(others)}.')
        if not findings and (spike := self._curves.note()):
            notes.append(spike)
        if self._bad_norm and not findings:
            is_guarded = self._hooks & {'NaNSkipHook', 'DivergenceHook'}
            notes.append(
                'grad_norm is NaN or infinite in places. Under fp16 that is routine now and then'
                + ('.' if is_guarded else '; if it stays so, add NaNSkipHook.')
            )
        return Diagnosis(findings, tuple(notes))

    def _findings(self) -> tuple[Finding, ...]:
        """The failure's, with what the rest of the log shows. A cause comes before its effect."""
        found = self.failure.findings()
        causes = {item.cause for item in found}
        if (curve := self._curves.finding(self._bad_norm)) and (
            curve.cause == 'not-memory' or curve.cause not in causes
        ):
            is_main = self._training_continued or (found and found[0].cause == 'non-finite')
            found.insert(0 if is_main else len(found), curve)
        if causes & _CAN_BE_A_LEAK:
            found += self._warnings.get(LEAK_WARNING, [])
        raised = self.failure.exception
        if causes <= {None, 'not-memory'} and (raised is None or raised.is_ctrl_c):
            found = [*self._wait, *found]
        found = found or self._warnings_of(Rank.OWN_WARNING) or self._warnings_of(Rank.SYMPTOM)
        found = [with_callback(self._callbacks, item) for item in found]
        return tuple(for_a_user_of(self._hooks, item) for item in found)

    def _warnings_of(self, rank: Rank) -> list[Finding]:
        return [item for one, found in self._warnings.items() if one.rank == rank for item in found]

    def _read(self, window: Window) -> None:
        self._bad_norm = self._bad_norm or any(any(window.find(one)) for one in NON_FINITE_NORM)
        self._hooks.update(hooks_in(window), refusals_in(window))
        self._callbacks.update(callbacks_in(window))
        losses = self._loss_reader.read(window)
        for loss in losses:
            self._curves.add(loss.name, loss.value, window.text, loss.row)

        position = window.start
        for index, what in sorted([*_matches(window), *_signs_in(losses)], key=lambda hit: hit[0]):
            if FINITE_LOSS.search(window.text, position, index):
                self._end_failure()
            self._add(what, Site(window.text, index))
            position = index
        healthy = FINITE_LOSS.search(window.text, position)
        if healthy and healthy.start() < window.end:
            self._end_failure()

    def _add(self, what: Signature | str, site: Site) -> None:
        failure = self._current
        if isinstance(what, Signature):
            self._hooks.update([what.hook] if what.hook else [])
            if what.rank < Rank.OWN_WARNING:
                failure.known.setdefault(what, site)
            elif what.rank == Rank.WAIT:
                self._wait = [] if _PROGRESS.search(site.after) else what.findings(site)
            elif not self._warnings.get(what):
                self._warnings[what] = what.findings(site)
        elif what == 'finite row':
            self._end_failure()
        elif what == 'loss':
            failure.first_bad_loss = failure.first_bad_loss or site
        elif what == 'exception':
            if _EXCEPT_CLAUSE.search(site.before[-60:]):
                return
            raised, earlier = Raised.at(site), failure.exception
            if raised.is_second_hand:
                failure.second_hand = raised.line
            elif raised.rule or not (earlier and earlier.rule):  # cleaning up may raise another
                failure.exception = raised
        elif reading := read_message(site.before, site.after):
            known, _ = failure.readings.get(reading.device, (None, None))
            # A summary that repeats the message may truncate it.
            if reading.total or not (known and known.total):
                failure.readings[reading.device] = reading, site
            if len(failure.readings) > _MAX_DEVICES:
                failure.readings.popitem()

    def _end_failure(self, is_last: bool = False) -> None:
        """A launcher's summary can come after buffered log lines, and is not a new failure."""
        self._wait = self._wait if is_last else []
        current, self._current = self._current, Failure()
        if current.is_first_hand and self.failure.is_first_hand:
            self._earlier = self.failure
        if current.is_first_hand or (current != Failure() and not self.failure.is_first_hand):
            self.failure = current


_PATTERNS: list[tuple[Signature | str, tuple]] = [
    ('allocator', ANCHORS),
    ('loss', NON_FINITE_LOSS),
    ('exception', EXCEPTION),
    *((signature, signature.patterns) for signature in SIGNATURES),
]


def _matches(window: Window) -> Iterator[tuple[int, Signature | str]]:
    for what, patterns in _PATTERNS:
        for pattern in patterns:
            for match in window.find(pattern):
                yield match.start(), what


def _signs_in(losses: list[Loss]) -> Iterator[tuple[int, str]]:
    """Rows with a bad loss, and healthy rows of a table, which FINITE_LOSS can't see."""
    bad = {loss.row for loss in losses if not math.isfinite(loss.value)}
    yield from ((row, 'loss') for row in bad)
    yield from (
        (row, 'finite row') for row in {one.row for one in losses if one.is_in_a_table} - bad
    )


def explain_stream(stream: TextIO) -> Diagnosis:
    return Scan(stream).diagnosis()
