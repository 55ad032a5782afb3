"""Go through a log once, and explain the failure that ended it."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, field, replace
from typing import Iterator, TextIO, get_args

from mmoom.diagnose import signatures
from mmoom.diagnose.allocator import ANCHORS, Reading, read_message
from mmoom.diagnose.arithmetic import judge
from mmoom.diagnose.findings import Cause, Diagnosis, Finding
from mmoom.diagnose.places import Place, at_place, judge_bare_error, place_of
from mmoom.diagnose.signatures import Rank, Signature
from mmoom.diagnose.text import CONTEXT_CHARS, Window, quote, squeeze, windows
from mmoom.utils.units import format_bytes, parse_bytes

_MAX_DEVICES = 64
_HOST_REQUEST = re.compile(r'toallocate(\d{1,20}(?:\.\d{0,6})?(?:bytes|[kmgtpe]i?b))')
_LARGER_THAN_MOST_HOSTS = 2**40
_ITERATION = re.compile(r'(?:Epoch|Iter)(?:\(train\))?\s*(?:\[[\d\s/]{1,24}\]){1,2}')
_EXCEPT_CLAUSE = re.compile(r'\bexcept [\w.]*$')
_ABOUT_MEMORY = re.compile(
    r'out ?of ?memory|\boom\b|alloc|leak|(?:enough|insufficient) memory', re.I
)


@dataclass(frozen=True)
class _TextPosition:
    text: str
    index: int

    @property
    def before(self) -> str:
        return self.text[max(0, self.index - CONTEXT_CHARS) : self.index]

    @property
    def after(self) -> str:
        return self.text[self.index : self.index + CONTEXT_CHARS]


@dataclass
class Failure:
    """The errors between two signs of healthy training, taken as one failure."""

    readings: dict[str, tuple[Reading, _TextPosition]] = field(default_factory=dict)
    known: dict[Signature, _TextPosition] = field(default_factory=dict)
    exception: str | None = None
    second_hand: str | None = None
    first_bad_loss: _TextPosition | None = None

    @property
    def is_first_hand(self) -> bool:
        known = any(signature.rank < Rank.AFTERMATH for signature in self.known)
        return bool(known or self.readings or self.exception or self.first_bad_loss)

    @property
    def has_figures(self) -> bool:
        return any(reading.total for reading, _ in self.readings.values())

    @property
    def bare_error_place(self) -> Place | None:
        site = self.known.get(signatures.BARE_CUDA)
        return place_of(site.before) if site else None

    def findings(self) -> list[Finding]:
        ranks = [signature.rank for signature in self.known]
        ranks += [Rank.SPECIFIC] if self.readings else []
        ranks += [Rank.EXCEPTION] if self.exception else []
        best = min(ranks, default=Rank.AFTERMATH)

        found = self._device_findings()
        for signature, site in self.known.items():
            if signature.rank == best:
                found += self._known_findings(signature, site)
        if self.first_bad_loss and not any(item.cause == 'non-finite' for item in found):
            found.append(_bad_loss_finding(self.first_bad_loss))
        if best == Rank.EXCEPTION and self.exception:
            found.append(_exception_finding(self.exception, after_bad_loss=bool(found)))
        if not found and self.second_hand:
            reason = f'"{self.second_hand}" reports that another process failed, but not why.'
            found.append(Finding(None, reason, ("Pass the whole log, with every rank's output.",)))
        return found

    def _device_findings(self) -> list[Finding]:
        """Ranks that failed for the same cause share one finding."""
        alike: dict[str | None, list[tuple[str, Finding]]] = {}
        for device, (reading, site) in sorted(self.readings.items()):
            for finding in judge(reading):
                if finding.cause is None and not reading.total and self.has_figures:
                    continue
                placed = at_place(finding, place_of(site.before))
                alike.setdefault(finding.cause, []).append((device, placed))
        found = []
        for (_, first), *rest in alike.values():
            also = f' Likewise {", ".join(device for device, _ in rest)}.' if rest else ''
            found.append(replace(first, reason=first.reason + also))
        return found

    def _known_findings(self, signature: Signature, site: _TextPosition) -> list[Finding]:
        if signature is signatures.BARE_CUDA:
            return [judge_bare_error(self.bare_error_place)]
        if signature is signatures.HOST_ALLOCATION:
            return [_host_finding(site)]
        if signature is signatures.OWN_STOP:
            return [] if self.readings else _findings_from_hook_message(site) or [signature.finding]
        return [signature.finding]


def _findings_from_hook_message(site: _TextPosition) -> list[Finding]:
    """Repeat the hooks' own diagnosis, which was based on measurements during the run."""
    message = squeeze(site.after[:2000]).decode()
    reason = 'mmoom stopped the run when memory ran out, and found this cause from live figures.'
    advice = ('Follow the advice in its message, which also says who holds the memory.',)
    return [
        Finding(cause, reason, advice, certain=not match[1])
        for cause in get_args(Cause)
        if (match := re.search(rf'{cause}(\(likely\))?:', message))
    ]


def _host_finding(site: _TextPosition) -> Finding:
    finding = signatures.HOST_ALLOCATION.finding
    match = _HOST_REQUEST.search(squeeze(site.after[:300]).decode())
    request = parse_bytes(match[1]) if match else 0
    if not request:
        return finding
    advice = finding.advice
    if request >= 2**30:
        check = "Check the shapes at the traceback's last line, and compute that array in chunks."
        advice = (check,) if request >= _LARGER_THAN_MOST_HOSTS else (check, *advice)
    reason = f'The host refused {format_bytes(request)} of RAM. No GPU memory is involved.'
    return replace(finding, reason=reason, advice=advice)


def _bad_loss_finding(site: _TextPosition) -> Finding:
    iterations = _ITERATION.findall(site.before[-300:])
    when = f', first at {quote(" ".join(iterations[-1].split()))}' if iterations else ''
    reason = f'The log shows a loss that is NaN or infinite{when}.'
    return Finding('non-finite', reason, signatures.FIND_THE_NAN, certain=True)


def _exception_finding(line: str, after_bad_loss: bool) -> Finding:
    advice = ("Start from the traceback's last line in your own code.",)
    if after_bad_loss:
        return Finding(None, f'whether that led to "{line}".', advice)
    if _ABOUT_MEMORY.search(line):
        return Finding(None, f'"{line}" is about memory, but has no figures we can read.', advice)
    return Finding('not-memory', f'"{line}" is no memory or NaN error that we know.', advice)


class Scan:
    """Holds two failures at most, so memory doesn't grow with the log."""

    def __init__(self, stream: TextIO) -> None:
        self.failure = Failure()
        self._current = Failure()
        self._earlier: Failure | None = None
        self._bad_norm = False
        for window in windows(stream):
            self._read(window)
        self._training_continued = self.failure.is_first_hand and not self._current.is_first_hand
        self._end_failure()

    def diagnosis(self) -> Diagnosis:
        findings = self.failure.findings()
        notes = []
        if self._training_continued:
            notes.append('The log goes on with a finite loss after this.')
        earlier = Diagnosis(tuple(self._earlier.findings())).causes if self._earlier else []
        others = [cause for cause in earlier if cause not in {item.cause for item in findings}]
        if others:
            notes.append(f'Earlier in the log, training went on after: {", ".join(others)}.')
        if self._bad_norm and not findings:
            notes.append(
                'grad_norm is NaN or infinite in places. Under fp16 that is routine now and then; '
                'if it stays so, add NaNSkipHook.'
            )
        return Diagnosis(tuple(findings), tuple(notes))

    def _read(self, window: Window) -> None:
        self._bad_norm = self._bad_norm or any(
            any(window.find(pattern)) for pattern in signatures.NON_FINITE_NORM
        )
        position = window.start
        for index, what in sorted(_matches(window), key=lambda hit: hit[0]):
            if signatures.FINITE_LOSS.search(window.text, position, index):
                self._end_failure()
            self._add(what, _TextPosition(window.text, index))
            position = index
        healthy = signatures.FINITE_LOSS.search(window.text, position)
        if healthy and healthy.start() < window.end:
            self._end_failure()

    def _add(self, what: Signature | str, site: _TextPosition) -> None:
        failure = self._current
        if isinstance(what, Signature):
            failure.known.setdefault(what, site)
        elif what == 'loss':
            failure.first_bad_loss = failure.first_bad_loss or site
        elif what == 'exception':
            line = quote(site.after[:400])
            if _EXCEPT_CLAUSE.search(site.before[-60:]):
                return
            if signatures.SECOND_HAND.search(line):
                failure.second_hand = line
            else:
                failure.exception = line
        elif reading := read_message(site.before, site.after):
            known, _ = failure.readings.get(reading.device, (None, None))
            # A summary that repeats the message may truncate it.
            if reading.total or not (known and known.total):
                failure.readings[reading.device] = reading, site
            if len(failure.readings) > _MAX_DEVICES:
                failure.readings.popitem()

    def _end_failure(self) -> None:
        """A launcher's summary can come after buffered log lines, and is not a new failure."""
        current, self._current = self._current, Failure()
        if current.is_first_hand and self.failure.is_first_hand:
            self._earlier = self.failure
        if current.is_first_hand or (current != Failure() and not self.failure.is_first_hand):
            self.failure = current


_PATTERNS: list[tuple[Signature | str, tuple]] = [
    ('allocator', ANCHORS),
    ('loss', signatures.NON_FINITE_LOSS),
    ('exception', signatures.EXCEPTION),
    *((signature, signature.patterns) for signature in signatures.SIGNATURES),
]


def _matches(window: Window) -> Iterator[tuple[int, Signature | str]]:
    for what, patterns in _PATTERNS:
        for pattern in patterns:
            for match in window.find(pattern):
                yield match.start(), what


def explain_stream(stream: TextIO) -> Diagnosis:
    return Scan(stream).diagnosis()


def explain(text: str) -> Diagnosis:
    return explain_stream(io.StringIO(text))
