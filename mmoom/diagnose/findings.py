"""The parts of a diagnosis, and its output as text or JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

JSON_VERSION = 1

Cause = Literal[
    'batch-too-large',
    'single-allocation',
    'fragmentation',
    'other-process',
    'process-cap',
    'host-memory',
    'shared-memory',
    'leak',
    'non-finite',
    'divergence',
    'not-memory',
]


@dataclass(frozen=True)
class Finding:
    """`cause` is None if the text doesn't show a cause. The best advice comes first."""

    cause: Cause | None
    reason: str
    advice: tuple[str, ...]
    certain: bool = False

    @property
    def headline(self) -> str:
        if self.cause is None:
            return f"Can't tell: {self.reason}"
        return f'{self.cause}{"" if self.certain else " (likely)"}: {self.reason}'


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def causes(self) -> list[Cause]:
        return list(dict.fromkeys(item.cause for item in self.findings if item.cause))

    @property
    def status(self) -> str:
        return 'explained' if self.causes else 'unclear' if self.findings else 'no-error'

    def as_json(self) -> dict[str, Any]:
        return dict(
            version=JSON_VERSION,
            status=self.status,
            causes=self.causes,
            findings=[asdict(item) for item in self.findings],
            notes=self.notes,
        )

    def as_text(self) -> str:
        lines = [] if self.findings else ['Found no error in this text.']
        for finding in self.findings:
            lines.append(finding.headline)
            lines += [f'  {number}. {step}' for number, step in enumerate(finding.advice, 1)]
        return '\n'.join([*lines, *self.notes])
