import copy
import json
import logging
import math

import pytest

from mmoom import TrainingStopped
from mmoom.events import file as events
from mmoom.events.file import EventFile, read_events
from mmoom.events.journal import Journal


def test_events_are_strict_json_and_a_cut_line_is_passed_over(tmp_path):
    file = EventFile(tmp_path, rank=2)
    file.write('loss', 'train', 1, 'sample', loss=math.nan, file='a\udc80"\n.jpg')
    with file.path.open('a') as cut:
        cut.write('{"version": 1, "kind": "lo')
    json.loads(file.path.read_text().splitlines()[0], parse_constant=pytest.fail)
    (event,) = read_events(file.path)
    assert (event['loss'], event['rank'], event['file']) == (None, 2, 'a\udc80"\n.jpg')


def test_each_point_of_a_curve_can_be_read_as_soon_as_it_is_written(tmp_path):
    file = EventFile(tmp_path, rank=0)
    for count, action in enumerate(['sample', 'sample', 'skip', 'sample'], start=1):
        file.write('loss', 'train', count, action)
        assert len(list(read_events(file.path))) == count
    copy.deepcopy(file).write('loss', 'train', 5, 'sample')
    assert len(list(read_events(file.path))) == 5


def test_the_reason_for_a_stop_is_kept_if_the_file_was_removed_during_the_run(tmp_path):
    file = EventFile(tmp_path, rank=0)
    file.write('loss', 'train', 1, 'sample')
    file.path.unlink()
    file.write('oom', 'train', 2, 'stop')
    assert [event['action'] for event in read_events(file.path)] == ['stop']


def test_a_write_that_a_full_disk_cut_short_does_not_take_the_next_event_with_it(tmp_path):
    resource = pytest.importorskip('resource')
    file, limits = EventFile(tmp_path, rank=0), resource.getrlimit(resource.RLIMIT_FSIZE)
    file.write('loss', 'train', 1, 'sample')
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.path.stat().st_size + 20, limits[1]))
    try:
        with pytest.raises(OSError, match='too large'):
            file.write('loss', 'train', 2, 'sample')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.write('loss', 'train', 3, 'sample')
    assert [event['iter'] for event in read_events(file.path)] == [1, 3]


def test_a_line_that_is_no_event_is_passed_over(tmp_path):
    (tmp_path / 'events.jsonl').write_text('[' * 100_000 + '\n7\n{"version": 1}\n')
    assert list(read_events(tmp_path / 'events.jsonl')) == [dict(version=1)]


def test_a_newer_format_is_refused_with_the_fix(tmp_path):
    (tmp_path / 'events.jsonl').write_text('{"version": 2}\n')
    with pytest.raises(ValueError, match='Upgrade mmoom'):
        list(read_events(tmp_path / 'events.jsonl'))


def test_a_full_file_stops_growing_but_still_takes_the_reason_for_a_stop(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(events, 'MAX_FILE_BYTES', 2**20 + 2000)
    journal = Journal(logging.getLogger('test'), tmp_path)
    for _ in range(100):
        journal.record('oom', 'split', 'a message')
    journal.stop('oom', 'the reason')
    written = list(read_events(tmp_path / 'events_rank0.jsonl'))
    assert 5 < len(written) < 20 and written[-1]['message'] == 'the reason'
    assert caplog.text.count('could not write an event') == 1


def test_curves_thin_out(tmp_path):
    journal = Journal(logging.getLogger('test'), tmp_path)
    for journal.iteration in range(1, 2**16):
        journal.plot('loss', loss=1.0)
    assert len(list(read_events(tmp_path / 'events_rank0.jsonl'))) == 255 + 8 * 128


def test_a_failed_diagnostic_warns_once_but_a_stop_or_ctrl_c_goes_through(caplog):
    journal = Journal(logging.getLogger('diagnostics'), None)
    for _ in range(2):
        with journal.optional('count'):
            raise KeyError('a bug')
    assert caplog.messages == ["mmoom: could not count (KeyError('a bug')). Training goes on."]
    for kind in (TrainingStopped, KeyboardInterrupt):
        with pytest.raises(kind), journal.optional('count'):
            raise kind('now')
