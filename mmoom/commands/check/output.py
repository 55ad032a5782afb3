"""The findings as text for a terminal, and as JSON. docs/check.md describes the format."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from mmoom.commands.check.datasets import Split
from mmoom.commands.check.exclusion import Exclusion
from mmoom.commands.check.findings import Group
from mmoom.commands.check.kinds import KINDS, Kind
from mmoom.commands.report.summary import printable
from mmoom.utils.text import counted

VERSION = 1
_FAULTS_SHOWN, _NOTES_SHOWN = 20, 5


class Finding(NamedTuple):
    key: str
    split: str
    group: Group

    @property
    def kind(self) -> Kind:
        return KINDS[self.key]

    @property
    def heading(self) -> str:
        count = f'{self.group.count:,} in ' if self.kind.fix else ''
        return f'{self.kind.title} ({count}{self.split})'


def findings_of(splits: Sequence[Split]) -> list[Finding]:
    """By kind, and so the faults come first."""
    groups = (
        (key, split.name, split.findings.groups.get(key)) for key in KINDS for split in splits
    )
    return [Finding(key, name, group) for key, name, group in groups if group and group.count]


def findings_to_show(splits: Sequence[Split]) -> list[Finding]:
    """Without the rankings in which no sample stands out. The JSON has those too."""
    own = {split.name: split.findings for split in splits}
    found = (
        one._replace(group=own[one.split].standing_out(one.key))
        if one.key in own[one.split].ranked
        else one
        for one in findings_of(splits)
    )
    return [one for one in found if one.group.count]


def verdict(splits: Sequence[Split]) -> str:
    faults = sum(one.group.count for one in findings_of(splits) if one.kind.is_fault)
    sizes = [f'{counted(one.findings.totals["samples"], "sample")} of {one.name}' for one in splits]
    return f'{counted(faults, "fault") if faults else "No faults"} in {" and ".join(sizes)}.'


def as_text(splits: Sequence[Split], page: str | None, exclusion: Exclusion | None) -> str:
    lines = []
    for one in findings_to_show(splits):
        shown = one.group.entries[: _FAULTS_SHOWN if one.kind.is_fault else _NOTES_SHOWN]
        lines.append(f'{"FAULT" if one.kind.is_fault else "Note"}: {one.heading}')
        lines += [f'  {e.file}{": " * bool(e.detail)}{e.detail}' for e in shown]
        if more := one.group.count - len(shown):
            lines.append(f'  ... and {more:,} more.')
        if one.kind.fix:
            lines.append(f'  {"Fix: " * one.kind.is_fault}{one.kind.fix}')
        lines.append('')
    lines += [verdict(splits), *([f'Wrote {page}'] if page else [])]
    lines += exclusion.in_words() if exclusion else []
    return '\n'.join(map(printable, lines))


def as_json(
    splits: Sequence[Split], page: str | None, exclusion: Exclusion | None
) -> dict[str, Any]:
    found = findings_of(splits)
    return dict(
        version=VERSION,
        status='faults' if any(one.kind.is_fault for one in found) else 'sound',
        splits=[
            dict(
                name=split.name,
                samples=split.findings.totals['samples'],
                through_pipeline=split.findings.totals['through the pipeline'],
            )
            for split in splits
        ],
        findings=[
            dict(
                kind=one.key,
                split=one.split,
                fault=one.kind.is_fault,
                title=one.kind.title,
                fix=one.kind.fix,
                count=one.group.count,
                files=[dict(file=entry.file, detail=entry.detail) for entry in one.group.entries],
            )
            for one in found
        ],
        page=page,
        exclude_list=exclusion
        and dict(file=exclusion.path, added=exclusion.added, hook=exclusion.hook),
    )
