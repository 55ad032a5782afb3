"""The HTML page. It is built as an element tree, so that all text is escaped."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from mmoom.commands.report import summary
from mmoom.commands.report.chart import curves_of, draw_chart
from mmoom.commands.report.runs import Run, Sample
from mmoom.commands.report.thumbnails import NoPicture, draw_thumbnail

MAX_SAMPLES = 48
MAX_ROWS = 200
_MAX_TEXT = 4000
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_page(title: str, runs: Sequence[Run], left_out: int = 0) -> bytes:
    style = Element('style')
    style.text = Path(__file__).with_suffix('.css').read_text(encoding='utf-8')
    head = _tag(
        'head',
        _tag('meta', charset='utf-8'),
        Element('meta', {'http-equiv': 'Content-Security-Policy', 'content': _SECURITY_POLICY}),
        _tag('meta', name='viewport', content='width=device-width, initial-scale=1'),
        _tag('title', f'mmoom report: {title}'),
        style,
    )
    main = _tag('main', _tag('h1', f'mmoom report: {title}'))
    if len(runs) > 1:
        links = [_tag('a', run.name, href=f'#run{number}') for number, run in enumerate(runs)]
        main.append(_tag('nav', 'Runs, newest first: ', *links))
    main.extend(_left_out(left_out, 'older run'))
    main.extend(_section(run, f'run{number}') for number, run in enumerate(runs))
    page = tostring(_tag('html', head, _tag('body', main), lang='en'), 'unicode', method='html')
    # A file name that wasn't valid UTF-8 holds lone surrogates.
    return f'<!doctype html>\n{page}\n'.encode(errors='replace')


def _section(run: Run, anchor: str) -> Element:
    section = _tag('section', _tag('h2', f'Run {run.name}'), _note(summary.extent(run)), id=anchor)
    section.extend(map(_note, run.left_out))
    if stop := summary.stop_of(run):
        section.append(_tag('p', _tag('b', f'Stopped at {stop.step}. '), stop.message, css='stop'))
    counts = [_tag('li', _tag('b', f'{n:,}'), f' {what}') for what, n in summary.tally(run).items()]
    section.append(_tag('ul', *(counts or [_tag('li', summary.no_faults(run))]), css='tally'))
    main_curves, other_curves = curves_of(run)
    section.extend(_chart(run, main_curves))
    if other_curves:
        heading = _tag('summary', 'Other memory gauges')
        section.append(_tag('details', heading, *_chart(run, other_curves)))
    for part in (_leaks, _samples, _plans, _events):
        section.extend(part(run))
    return section


def _chart(run: Run, curves: list[str]) -> list[Element]:
    try:
        svg = draw_chart(run, curves)
    except Exception as error:  # the rest of the page is still of use
        return [_note(f'The chart could not be drawn: {error!r}.')]
    alt = 'Curves over the iterations, with the events marked'
    return [_tag('img', src=_data_url('svg+xml', svg), alt=alt, css='chart')] if svg else []


def _leaks(run: Run) -> list[Element]:
    rows = []
    for leak in run.leaks.values():
        holder: Element | str = _tag('code', leak.holder) if leak.holder else 'not found'
        rows.append((str(leak.step), summary.describe_growth(leak), holder))
    return _table('Leaks', ('Found at', 'Growth', 'Holder'), rows)


def _plans(run: Run) -> list[Element]:
    rows = []
    for plan, steps in run.plans.items():
        blocks = [name + f' (in {n} chunks)' * (n > 1) for name, n in plan.recompute]
        what = summary.describe_plan(plan), summary.describe_exactness(plan)
        rows.append((str(min(steps)), *what, _tag('code', ', '.join(blocks))))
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
        _tag('h3', 'Samples'),
        _note('Samples at fault come first. Boxes at fault are red.'),
        _tag('div', *cards, css='samples'),
        *_left_out(len(suspects) - len(cards), 'more sample'),
    ]


def _card(sample: Sample, run: Run) -> Element:
    try:
        jpeg = draw_thumbnail(sample, run.folder)
        picture = _tag('img', src=_data_url('jpeg', jpeg), alt=sample.file)
    except NoPicture as reason:
        picture = _tag('div', str(reason), css='absent')
    notes = [f'At {min(sample.steps)}']
    if len(sample.steps) > 1:
        notes[0] += f' and in {summary.counted(len(sample.steps) - 1, "later step")}'
    facts = [' x '.join(map(str, sample.size))] if sample.size else []
    facts += [summary.counted(sample.instances, 'instance')] if sample.instances else []
    notes += [', '.join(facts)] if facts else []
    if not sample.faults:
        notes.append('Its batch was non-finite, but no flaw was found in it')
    if sample.mixed:
        notes.append('Mixed with other images, so the fault may lie in one of those')
    caption = _tag(
        'figcaption',
        _tag('code', sample.file),
        *(_tag('p', flaw, css='flaw') for flaw in sample.faults),
        _note('. '.join(notes) + '.'),
    )
    return _tag('figure', picture, caption)


def _table(
    title: str, columns: Iterable[str], rows: Sequence[Sequence[Element | str]], **attributes: str
) -> list[Element]:
    """A long table keeps its first and last rows: how problems began, and how the run ended."""
    if not rows:
        return []
    shown = rows if len(rows) <= MAX_ROWS else [*rows[: MAX_ROWS // 2], *rows[-MAX_ROWS // 2 :]]
    table = _tag(
        'table',
        _tag('tr', *(_tag('th', column) for column in columns)),
        *(_tag('tr', *(_tag('td', cell) for cell in row)) for row in shown),
        **attributes,
    )
    omitted = _left_out(len(rows) - len(shown), 'middle row')
    return [_tag('h3', title), *omitted, _tag('div', table, css='scroll')]


def _left_out(count: int, noun: str) -> list[Element]:
    return [_note(f'Not shown: {summary.counted(count, noun)}.')] if count else []


def _note(text: str) -> Element:
    return _tag('p', text, css='quiet')


def _data_url(image_type: str, content: bytes) -> str:
    return f'data:image/{image_type};base64,{base64.b64encode(content).decode()}'


def _tag(tag: str, *children: Element | str, css: str = '', **attributes: str) -> Element:
    element = Element(tag, {'class': css} if css else {}, **attributes)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
            continue
        text = child if len(child) <= _MAX_TEXT else f'{child[:_MAX_TEXT]}...'
        if len(element):
            element[-1].tail = (element[-1].tail or '') + text
        else:
            element.text = (element.text or '') + text
    return element
