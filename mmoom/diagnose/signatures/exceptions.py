"""Exceptions that no signature knows by their text alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.signatures.tracebacks import Rule, rule_for
from mmoom.diagnose.text import Pattern, Site, quote

EXCEPTION = tuple(
    Pattern(re.compile(regex, re.MULTILINE), (needle,))
    for regex, needle in (
        (r'\b[A-Z]\w{0,60}\n?Error\s?:|\bAssertionError\b', b'error'),
        (r'\b\w{0,60}Exception:', b'exception:'),
        (r'\b(?:NotImplementedError|KeyboardInterrupt|StopIteration|EOFError)\b', b'traceback'),
        (r'\b(?:cv2|zlib|struct)\.error:', b'.error:'),
        ('Segmentation fault', b'segmentationfault'),
        ('TrainingStopped:', b'trainingstopped'),
        ('SIGSEGV', b'sigsegv'),
    )
)
# Exceptions that only report that another process failed.
_SECOND_HAND = re.compile(
    r'ChildFailed|SignalException|CalledProcess|Process(?:Raised|Exited)|Dist\w+Error|NCCL|'
    r'BrokenPipe|EOFError|Connection ?(?:closed|reset|refused)|exited unexpectedly|Socket Timeout|'
    r'lost contact with another rank|Timed out waiting|operation timeout|'
    r'DataLoader worker \(pid',
    re.IGNORECASE,
)
_ABOUT_MEMORY = re.compile(
    r'out ?of ?memory|\boom\b|alloc|leak|(?:enough|insufficient) memory', re.I
)
_OWN_STOP = 'TrainingStopped:'


class Raised(NamedTuple):
    """An exception's line, and the rule that fits its traceback."""

    line: str
    rule: Rule | None

    @classmethod
    def at(cls, site: Site) -> Raised:
        line = quote(site.after[:400])
        return cls(line, None if line.startswith(_OWN_STOP) else rule_for(site))

    @property
    def is_ctrl_c(self) -> bool:
        return self.line.startswith('KeyboardInterrupt')

    @property
    def is_second_hand(self) -> bool:
        return bool(_SECOND_HAND.search(self.line)) and not (self.rule and self.rule.errors)

    def finding(self, after_bad_loss: bool) -> Finding:
        line, rule = self
        advice = ("Start from the traceback's last line in your own code.",)
        if after_bad_loss:
            return Finding(None, f'whether that led to "{line}".', advice)
        if _ABOUT_MEMORY.search(line) and not (rule and rule.errors):
            reason = f'"{line}" is about memory, but has no figures we can read.'
            return Finding(None, reason, advice)
        if rule:
            return Finding('not-memory', rule.reason.format(line=line), rule.advice)
        if line.startswith(_OWN_STOP):
            reason = f'mmoom stopped the run: "{line[len(_OWN_STOP) :].strip()}"'
            return Finding('not-memory', reason, ('Make the change that its message asks for.',))
        return Finding('not-memory', f'"{line}" is no memory or NaN error that we know.', advice)
