"""Whatever is wrong with one line or file, the rest is reported."""

import json
import math
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmoom.commands.report import page
from mmoom.commands.report.write import PAGE_NAME, write_report
from mmoom.events.file import read_events
from tests.commands.report.sample_run import events_of, write_eventful_run

GOOD = dict(version=1, kind='oom', phase='train', iter=7, rank=0, action='collect', time=1)
ODD_VALUES = [
    *(1e308, -1e308, 5e-324, 1e100, 1e-100, math.nan, math.inf, 10**400, 10**12, -1, 0),
    *(None, True, '', 'a\udc80\0$\\x$', 'sample', 'stop', 'leak', [], {}, [[None]], {'a': [1]}),
]
ABSENT = object()


def line(**changes):
    return json.dumps({**GOOD, 'iter': 9, **changes})


def report_on(folder, *lines):
    (folder / 'events_rank0.jsonl').write_text('\n'.join(lines) + '\n')
    return write_report(folder), (folder / PAGE_NAME).read_text(encoding='utf-8')


BAD_LINES = dict(
    cut=line()[:-9],
    deep='[' * 100_000,
    deep_field=line(message='X').replace('"X"', '[' * 600 + ']' * 600),
    no_object='[1]',
    no_version='{"loss": 1}',
    newer=line(version=2),
    no_kind=line(kind=None),
    negative=line(iter=-1),
    huge=line(iter=10**400),
    endless=line(iter='X').replace('"X"', '9' * 5000),
    infinite=line(rank=math.inf),
    late_field=line(action='skip', samples=[dict(file='a.png'), 'b.png']),
    short_box=line(action='skip', samples=[dict(boxes=[[1, 2]])]),
    plan=line(action='split', plan=dict(parts=[2])),
    loss=line(kind='loss', action='sample', loss='high'),
)


@pytest.mark.parametrize('name', BAD_LINES)
def test_a_bad_line_costs_only_itself_and_is_counted(tmp_path, monkeypatch, name):
    monkeypatch.setattr(page, 'draw_chart', lambda *_: None)
    summary, html = report_on(tmp_path, BAD_LINES[name], '', json.dumps(GOOD), BAD_LINES[name])
    first, _, weights, counts, left_out, _ = summary.splitlines()
    assert weights.startswith('  As far as the readable events show')
    assert first.endswith('up to iteration 7') and counts == '  1 x out of memory: retried'
    for text in (left_out, html):
        assert 'Left out: 2 unreadable lines. The first is line 1 of events_rank0.jsonl' in text


@pytest.mark.parametrize(
    'values', [(1, 1e308, -1e308), (5e-324, 1, 1e308), (1e-100, 1e-100, 1e100), (10**400, math.nan)]
)
def test_extreme_figures_and_odd_letters_are_drawn(tmp_path, values):
    points = [
        line(kind=kind, action='sample', iter=10 ** (4 * index), **{name: value})
        for kind, name in (('loss', 'loss'), ('memory', 'a\udc80\0'))
        for index, value in enumerate(values)
    ]
    summary, html = report_on(tmp_path, *points, line(kind='猫\udc80\0'))
    assert 'Left out' not in summary and 'class="chart"' in html


@pytest.mark.parametrize('make', [os.mkdir, os.mkfifo, lambda path: os.symlink(path, path)])
def test_a_file_that_cannot_be_read_costs_only_itself(tmp_path, make):
    events_of(tmp_path, 'run').write('headroom', 'train', 7, 'advise')
    make(tmp_path / 'run' / 'mmoom' / 'events_rank1.jsonl')
    summary = write_report(tmp_path)
    assert 'iteration 7' in summary and 'Left out: events_rank1.jsonl' in summary


def test_an_unreadable_run_is_named_and_not_called_free_of_faults(tmp_path):
    events_of(tmp_path, 'good').write('oom', 'train', 7, 'collect')
    (tmp_path / 'bad' / 'mmoom').mkdir(parents=True)
    (tmp_path / 'bad' / 'mmoom' / 'events_rank0.jsonl').write_bytes(b'\xff\0')
    summary = write_report(tmp_path)
    assert 'Run bad: no readable events' in summary and 'No faults' not in summary


@pytest.mark.parametrize('text, reason', [('', 'no readable'), (line(version=2), 'Upgrade mmoom')])
def test_with_nothing_to_report_the_reason_is_given(tmp_path, text, reason):
    with pytest.raises(ValueError, match=reason):
        report_on(tmp_path, text)


def test_a_chart_that_fails_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(page, 'draw_chart', lambda *_: 1 / 0)
    _, html = report_on(tmp_path, line(message='the message'))
    assert 'could not be drawn' in html and 'the message' in html


def mutated(value, draw):
    """Replace or remove one value, at any depth."""
    keys = sorted(value) if isinstance(value, dict) else range(len(value))
    key, copy = draw(st.sampled_from(keys)), value.copy()
    if isinstance(value[key], (dict, list)) and value[key] and draw(st.integers(0, 3)):
        copy[key] = mutated(value[key], draw)
    elif (new := draw(st.sampled_from([*ODD_VALUES, ABSENT]))) is ABSENT:
        del copy[key]
    else:
        copy[key] = new
    return copy


@pytest.fixture(scope='module')
def real_events(tmp_path_factory):
    """One of each kind and action, and the folder of their images."""
    folder = tmp_path_factory.mktemp('real')
    write_eventful_run(folder)
    stored = (Path(__file__).parents[2] / 'formats').glob('events*.jsonl')
    files = [*sorted(stored), *sorted(folder.rglob('*.jsonl'))]
    events = {(e['kind'], e['action']): e for file in files for e in read_events(file)}
    return folder, list(events.values())


@settings(max_examples=20)
@given(st.data())
def test_real_events_with_any_field_changed_still_give_a_whole_report(real_events, data):
    images, events = real_events
    lines = [json.dumps(mutated(event, data.draw)) for event in events * 3]
    with tempfile.TemporaryDirectory(dir=images) as folder:
        summary, html = report_on(Path(folder), *lines, line(kind='intact'))
    assert '1 x intact: collect' in summary and 'could not be drawn' not in html
