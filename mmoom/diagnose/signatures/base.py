"""What a signature is, and which one counts when several occur together."""

from __future__ import annotations

from enum import IntEnum
from typing import Callable, List

from mmoom.diagnose.findings import Cause, Finding
from mmoom.diagnose.text import Pattern, Site, phrase

Reader = Callable[[Finding, Site], List[Finding]]


class Rank(IntEnum):
    """One error causes others. Among errors that occur together, the lowest rank is the cause."""

    OWN_STOP = 0  # it quotes other errors, and knows more than they do
    KERNEL_ASSERTION = 1
    SPECIFIC = 2
    BROKEN_CONTEXT = 3
    BARE_CUDA = 4
    LIBRARY = 5
    VAGUE = 6
    KILLED = 7
    EXCEPTION = 8
    SIGNAL = 9  # a launcher also sends one after a rank's exception
    AFTERMATH = 10
    # The run goes on after these.
    OWN_WARNING = 11
    SYMPTOM = 12
    WAIT = 13  # it matters only if the run got no further


class Signature:
    """`read` fits the finding to the text around a match. `hook` writes such a message."""

    def __init__(
        self,
        rank: Rank,
        cause: Cause | None,
        reason: str,
        advice: tuple[str, ...],
        *wordings: str | Pattern,
        certain: bool = False,
        read: Reader | None = None,
        hook: str | None = None,
    ) -> None:
        self.rank, self.read, self.hook = rank, read, hook
        self.finding = Finding(cause, reason, advice, certain)
        self.patterns = tuple(phrase(item) if isinstance(item, str) else item for item in wordings)

    def findings(self, site: Site) -> list[Finding]:
        return self.read(self.finding, site) if self.read else [self.finding]
