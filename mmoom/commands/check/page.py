"""The HTML page, with pictures of the bad samples."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence
from xml.etree.ElementTree import Element

from mmoom.commands.check.datasets import Split
from mmoom.commands.check.findings import MOST_PICTURES, Entry
from mmoom.commands.check.output import Finding, findings_to_show, verdict
from mmoom.commands.report.markup import document, note, tag
from mmoom.commands.report.runs import Sample
from mmoom.commands.report.thumbnails import picture_of

_MOST_ROWS = 200
_WITHOUT_PICTURES = ('missing-file', 'damaged-annotation')


def render_page(title: str, splits: Sequence[Split]) -> bytes:
    found = findings_to_show(splits)
    faults = [one for one in found if one.kind.is_fault]
    counts = [
        tag('li', tag('b', f'{one.group.count:,}'), f' {one.kind.title} ({one.split})')
        for one in faults
    ]
    first = tag('section', tag('h2', verdict(splits)), tag('ul', *counts, css='tally'))
    notes = tag('section', tag('h2', 'Notes'), note('These are not faults.'))
    for one in found:
        (first if one.kind.is_fault else notes).extend(_finding(one))
    return document(f'mmoom check: {title}', [first, notes][: 1 + (len(found) > len(faults))])


def _finding(finding: Finding) -> list[Element]:
    entries = finding.group.entries[:_MOST_ROWS]
    has_pictures = finding.kind.is_of_a_sample and finding.key not in _WITHOUT_PICTURES
    pictured = MOST_PICTURES * has_pictures
    parts = [tag('h3', finding.heading), tag('p', finding.kind.fix)]
    if has_pictures:
        parts.append(tag('div', *map(_card, entries[:pictured]), css='samples'))
    if rows := [
        tag('tr', tag('td', tag('code', entry.file)), tag('td', entry.detail))
        for entry in entries[pictured:]
    ]:
        parts.append(tag('div', tag('table', *rows), css='scroll'))
    if more := finding.group.count - len(entries):
        parts.append(note(f'Not shown: {more:,} more.'))
    return parts


def _card(entry: Entry) -> Element:
    sample = Sample(entry.image)
    sample.boxes, sample.bad_boxes = [[*box] for box in entry.boxes], set(range(entry.bad_boxes))
    caption = tag('figcaption', tag('code', entry.file), tag('p', entry.detail, css='flaw'))
    return tag('figure', picture_of(sample, Path.cwd()), caption)
