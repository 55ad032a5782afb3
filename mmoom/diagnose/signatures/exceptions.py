"""Exceptions that no signature knows."""

from __future__ import annotations

import re

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.text import Pattern

EXCEPTION = tuple(
    Pattern(re.compile(regex, re.MULTILINE), (needle,))
    for regex, needle in (
        (r'\b[A-Z]\w{0,60}\n?Error\s?:|\bAssertionError\b', b'error'),
        (r'\b\w{0,60}Exception:', b'exception:'),
        (r'\b(?:NotImplementedError|KeyboardInterrupt|StopIteration)\b', b'traceback'),
        ('Segmentation fault', b'segmentationfault'),
        ('TrainingStopped:', b'trainingstopped'),
        ('SIGSEGV', b'sigsegv'),
    )
)
# Exceptions that only report that another process failed.
SECOND_HAND = re.compile(
    r'ChildFailed|SignalException|CalledProcess|Process(?:Raised|Exited)|Dist\w+Error|NCCL|'
    r'BrokenPipe|EOFError|Connection ?(?:closed|reset|refused)|exited unexpectedly|Socket Timeout|'
    r'lost contact with another rank',
    re.IGNORECASE,
)
_ABOUT_MEMORY = re.compile(
    r'out ?of ?memory|\boom\b|alloc|leak|(?:enough|insufficient) memory', re.I
)
_OWN_STOP = 'TrainingStopped:'


def judge_exception(line: str, after_bad_loss: bool) -> Finding:
    advice = ("Start from the traceback's last line in your own code.",)
    if after_bad_loss:
        return Finding(None, f'whether that led to "{line}".', advice)
    if _ABOUT_MEMORY.search(line):
        return Finding(None, f'"{line}" is about memory, but has no figures we can read.', advice)
    if line.startswith(_OWN_STOP):
        reason = f'mmoom stopped the run: "{line[len(_OWN_STOP) :].strip()}"'
        return Finding('not-memory', reason, ('Make the change that its message asks for.',))
    return Finding('not-memory', f'"{line}" is no memory or NaN error that we know.', advice)
