import logging

import pytest

from mmoom import TrainingStopped
from mmoom.diagnose.signatures import own
from mmoom.events.file import read_events
from mmoom.events.journal import Journal
from mmoom.events.types import TYPES, type_of


def test_no_code_has_two_rows_and_explain_knows_only_codes_that_have_one():
    codes = [f'[{row.code}]' for row in TYPES]
    assert len(set(codes)) == len(codes)
    for pattern in (pattern for signature in own.SIGNATURES for pattern in signature.patterns):
        assert any(map(pattern.regex.fullmatch, codes)), pattern.needles


@pytest.mark.parametrize(
    'kind, action, cause, code',
    [
        ('leak', 'report', 'peak', 'leak/report/peak'),
        ('leak', 'report', 'a_later_cause', 'leak/report'),
        ('later', 'mend', None, 'later/mend'),
    ],
)
def test_an_event_has_the_most_specific_row(kind, action, cause, code):
    assert type_of(dict(kind=kind, action=action, cause=cause)).code == code


def test_the_code_ends_the_first_line_of_the_log_and_the_error_but_not_the_event(tmp_path, caplog):
    error = Journal(logging.getLogger('test'), tmp_path).stop('oom', 'No room.\nThe figures.')
    assert (error.kind, str(error)) == ('oom', 'No room. [oom/stop]\nThe figures.')
    assert caplog.messages == [f'mmoom: {error}']
    (event,) = read_events(tmp_path / 'events_rank0.jsonl')
    assert event['message'] == 'No room.\nThe figures.'


def test_each_journal_that_a_stop_passes_records_it_once(tmp_path):
    outer, inner = (Journal(logging.getLogger('test'), tmp_path, rank) for rank in (0, 1))
    with pytest.raises(TrainingStopped), outer.recording_stops(), inner.recording_stops():
        raise inner.stop('data', 'Bad files.')
    for file in ('events_rank0.jsonl', 'events_rank1.jsonl'):
        assert [(one['kind'], one['action']) for one in read_events(tmp_path / file)] == [
            ('data', 'stop')
        ]
