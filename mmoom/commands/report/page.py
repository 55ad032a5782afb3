"""The HTML page of a work folder's runs."""

from __future__ import annotations

import re
from typing import Iterable, Sequence
from xml.etree.ElementTree import Element

from mmoom.commands.report import summary
from mmoom.commands.report.chart import curves_of, draw_chart
from mmoom.commands.report.markup import data_url, document, note, tag
from mmoom.commands.report.runs import Run, Sample
from mmoom.commands.report.thumbnails import picture_of

MAX_SAMPLES = 48
MAX_ROWS = 200


def render_page(title: str, runs: Sequence[Run], left_out: int = 0) -> bytes:
    parts = []
    if len(runs) > 1:
        links = [tag('a', run.name, href=f'#run{number}') for number, run in enumerate(runs)]
        parts.append(tag('nav', 'Runs, newest first: ', *links))
    parts.extend(_left_out(left_out, 'older run'))
    parts.extend(_section(run, f'run{number}') for number, run in enumerate(runs))
    return document(f'mmoom report: {title}', parts)


def _section(run: Run, anchor: str) -> Element:
    section = tag('section', tag('h2', f'Run {run.name}'), note(summary.extent(run)), id=anchor)
    css = 'verdict' if run.ending.how in ('finished', 'ended', 'running', 'unknown') else 'stop'
    section.append(tag('p', tag('b', run.ending.sentence), css=css))
    section.extend(map(note, run.left_out))
    section.extend(_what_to_do(run))
    counts = [tag('li', tag('b', f'{n:,}'), f' {what}') for what, n in summary.tally(run).items()]
    section.append(tag('ul', *(counts or [tag('li', summary.no_faults(run))]), css='tally'))
    main_curves, other_curves = curves_of(run)
    section.extend(_chart(run, main_curves))
    if other_curves:
        heading = tag('summary', 'Other memory gauges')
        section.append(tag('details', heading, *_chart(run, other_curves)))
    for part in (_restarts, _leaks, _samples, _plans, _events):
        section.extend(part(run))
    return section


def _what_to_do(run: Run) -> list[Element]:
    steps = [tag('li', *_with_code(step)) for step in run.advice.next_steps()]
    todo = [tag('h3', 'What to do'), tag('ol', *steps, css='todo')] if steps else []
    return [*todo, *(tag('p', verdict, css='verdict') for verdict in summary.verdicts(run))]


def _with_code(text: str) -> list[Element | str]:
    """The log puts names and commands between backticks."""
    parts = re.split('`([^`]+)`', text)
    return [tag('code', part) if index % 2 else part for index, part in enumerate(parts)]


def _chart(run: Run, curves: list[str]) -> list[Element]:
    try:
        svg = draw_chart(run, curves)
    except Exception as error:  # the rest of the page is still of use
        return [note(f'The chart could not be drawn: {error!r}.')]
    alt = 'Curves over the iterations, with the events marked'
    return [tag('img', src=data_url('svg+xml', svg), alt=alt, css='chart')] if svg else []


def _restarts(run: Run) -> list[Element]:
    rows = [
        (one.ended.name, one.ending.sentence, summary.describe_resume(one)) for one in run.restarts
    ]
    return _table('Restarts', ('Log folder', 'How it ended', 'The next went on'), rows)


def _leaks(run: Run) -> list[Element]:
    rows = []
    for leak in run.leaks.values():
        holder: Element | str = tag('code', leak.holder) if leak.holder else 'not found'
        rows.append((str(leak.step), summary.describe_growth(leak), holder))
    return _table('Leaks', ('Found at', 'Growth', 'Holder'), rows)


def _plans(run: Run) -> list[Element]:
    rows = []
    for plan, steps in run.plans.items():
        blocks = [name + f' (in {n} chunks)' * (n > 1) for name, n in plan.recompute]
        what = summary.describe_plan(plan), summary.describe_exactness(plan)
        rows.append((str(min(steps)), *what, tag('code', ', '.join(blocks))))
    return _table('Memory plans', ('First used', 'Plan', 'Result', 'Recomputed blocks'), rows)


def _events(run: Run) -> list[Element]:
    rows = [
        (str(item.step), summary.listed_ranks(run.incidents[item]), item.label, item.message)
        for item in run.timeline
    ]
    return _table('Events', ('When', 'Ranks', 'What', 'Message'), rows, css='events')


def _samples(run: Run) -> list[Element]:
    suspects = run.suspects
    if not suspects:
        return []
    cards = [_card(sample, run) for sample in suspects[:MAX_SAMPLES]]
    return [
        tag('h3', 'Samples'),
        note('Samples at fault come first. Boxes at fault are red.'),
        tag('div', *cards, css='samples'),
        *_left_out(len(suspects) - len(cards), 'more sample'),
    ]


def _card(sample: Sample, run: Run) -> Element:
    notes = [f'At {min(sample.steps)}']
    if len(sample.steps) > 1:
        notes[0] += f' and in {summary.counted(len(sample.steps) - 1, "later step")}'
    facts = [' x '.join(map(str, sample.size))] if sample.size else []
    facts += [summary.counted(sample.instances, 'instance')] if sample.instances else []
    notes += [', '.join(facts)] if facts else []
    if not sample.faults:
        notes.append('Its batch was skipped, but no flaw was found in it')
    if sample.mixed:
        notes.append('Mixed with other images, so the fault may lie in one of those')
    caption = tag(
        'figcaption',
        tag('code', sample.file),
        *(tag('p', flaw, css='flaw') for flaw in sample.faults),
        note('. '.join(notes) + '.'),
    )
    return tag('figure', picture_of(sample, run.folder), caption)


def _table(
    title: str, columns: Iterable[str], rows: Sequence[Sequence[Element | str]], **attributes: str
) -> list[Element]:
    """A long table keeps its first and last rows: how problems began, and how the run ended."""
    if not rows:
        return []
    shown = rows if len(rows) <= MAX_ROWS else [*rows[: MAX_ROWS // 2], *rows[-MAX_ROWS // 2 :]]
    table = tag(
        'table',
        tag('tr', *(tag('th', column) for column in columns)),
        *(tag('tr', *(tag('td', cell) for cell in row)) for row in shown),
        **attributes,
    )
    omitted = _left_out(len(rows) - len(shown), 'middle row')
    return [tag('h3', title), *omitted, tag('div', table, css='scroll')]


def _left_out(count: int, noun: str) -> list[Element]:
    return [note(f'Not shown: {summary.counted(count, noun)}.')] if count else []
