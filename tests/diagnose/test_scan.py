import io
import json
import re
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmoom.diagnose import text
from mmoom.diagnose.scan import explain_stream
from tests.diagnose.cases import (
    BARE,
    CASES,
    FULL,
    SCATTER,
    SIGKILL,
    classic,
    progress,
    traceback,
)
from tests.diagnose.pastings import PASTINGS
from tests.support.explaining import explain


@pytest.mark.parametrize('pasting', PASTINGS)
def test_each_case_gives_its_causes_however_it_is_pasted(pasting):
    answers = {name: explain(PASTINGS[pasting](message)) for name, (message, _) in CASES.items()}
    assert {name: (answer.status, answer.causes) for name, answer in answers.items()} == {
        name: ('explained' if causes else 'unclear', causes) for name, (_, causes) in CASES.items()
    }


@pytest.mark.parametrize(
    'fail',
    [lambda: torch.empty(2**50, dtype=torch.uint8), lambda: np.empty(2**50, dtype=np.uint8)],
    ids=['torch', 'numpy'],
)
def test_a_real_refusal_by_the_host_is_read_with_its_size(fail):
    with pytest.raises((RuntimeError, MemoryError)) as error:
        fail()
    answer = explain(error.exconly())
    assert answer.causes == ['host-memory']
    assert '1.00 PiB' in answer.as_text()


def test_the_answer_shows_the_arithmetic():
    answer = explain(classic('64.00 MiB', '12.00 GiB', '1.40 GiB', '20.00 MiB', '1.50 GiB', 3))
    sum_ = 'On GPU 3, 12.00 GiB - 20.0 MiB free - 1.50 GiB for this process = 10.48 GiB'
    assert sum_ in answer.as_text()


def test_the_neighbour_is_named_and_not_this_process():
    answer = explain(CASES['itself-and-a-neighbour-from-a-container'][0]).as_text()
    assert 'Process 7001 has 15.50 GiB' in answer
    assert '7002' not in answer


def test_a_bare_error_in_scatter_is_only_likely_and_no_smaller_batch_is_advised():
    (finding,) = explain(SCATTER).findings
    assert not finding.certain
    assert 'DataParallel' in finding.reason and "A smaller batch won't help" in finding.reason
    assert 'batch' not in ' '.join(finding.advice)


def test_an_earlier_traceback_is_not_taken_for_the_errors_own():
    earlier = traceback('scatter_gather.py', 'pass') + traceback('train.py', 'loss.backward()')
    assert 'DataParallel' not in explain(earlier + BARE).as_text()


def test_ranks_that_fail_alike_share_a_finding_and_others_get_their_own():
    crowded = classic('64.00 MiB', '15.78 GiB', '1.40 GiB', '21.00 MiB', '1.46 GiB', device=2)
    answer = explain(FULL + FULL.replace('GPU 0', 'GPU 1') + crowded)
    assert [item.cause for item in answer.findings] == ['batch-too-large', 'other-process']
    assert 'Likewise GPU 1' in answer.findings[0].reason


@pytest.mark.parametrize('cut', ['. GPU ', ' (GPU 0; 15.7'])
def test_a_copy_that_was_cut_short_neither_borrows_figures_nor_hides_them(cut):
    short = f'CUDA out of memory. Tried to allocate 14.00 GiB{cut}\n'
    assert (
        explain(short + FULL).findings == explain(FULL + short).findings == explain(FULL).findings
    )


def test_the_last_failure_is_explained_and_one_that_training_survived_is_noted():
    answer = explain(FULL + progress(100) + SIGKILL)
    assert answer.causes == ['host-memory']
    assert 'went on after: batch-too-large' in answer.as_text()


def test_buffered_log_lines_and_the_launchers_summary_do_not_hide_the_error():
    assert explain(FULL + progress(100) + 'ChildFailedError: \n').causes == ['batch-too-large']


def test_the_first_nan_loss_is_located():
    log = progress(50) + progress(100, 'nan') + progress(150, 'nan')
    assert 'first at Epoch(train) [3][100/700]' in explain(log).as_text()


@pytest.mark.parametrize(
    'healthy',
    [
        '',
        progress(50) * 3,
        progress(50, norm='inf'),
        "custom_hooks = [dict(type='NaNSkipHook'), dict(type='CheckInvalidLossHook')]",
        'loss: nanodet_loss  best_loss: inf  the loss is informative  bbox_mAP_s: nan',
        'Killed 3 idle workers. Mean Squared Error: 0.31. exit code 1370',
        'try:\n    step()\nexcept torch.cuda.OutOfMemoryError:\n    pass\nexcept MemoryError:\n',
    ],
)
def test_text_without_an_error_is_said_to_have_none(healthy):
    answer = explain(healthy)
    assert (answer.status, answer.causes) == ('no-error', [])


def test_quoted_text_cannot_drive_the_terminal():
    answer = explain('KeyError: \x1b]0;title\x07 \x9b2J ' + 'x' * 999).findings[0].reason
    assert answer.isprintable() and len(answer) < 250


@pytest.mark.parametrize('separator', ['\n', ' '])
def test_an_error_is_read_wherever_the_blocks_cut_it(monkeypatch, separator):
    monkeypatch.setattr(text, 'BLOCK_CHARS', 3000)
    monkeypatch.setattr(text, 'CONTEXT_CHARS', 1000)
    error = PASTINGS['rank-prefix'](traceback('adam.py', 'self._init_group(group)') + FULL)
    expected = explain(error)
    for length in range(1500, 3100, 7):
        log = ('.' * length + '\n' + error + 'done\n' * 900).replace('\n', separator)
        assert explain(log) == expected, length


@pytest.mark.parametrize('line', [progress(1), 'x', progress(1, 'nan'), FULL + progress(1)])
def test_memory_does_not_grow_with_the_log(monkeypatch, line):
    monkeypatch.setattr(text, 'BLOCK_CHARS', 2**13)

    def peak(length):
        stream = io.TextIOWrapper(io.BytesIO((line * (length // len(line)) + FULL).encode()))
        tracemalloc.start()
        try:
            assert 'batch-too-large' in explain_stream(stream).causes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(100_000)
    assert peak(500_000) < short + 150_000


_AMOUNTS = st.sampled_from(['0 bytes', '0.00 GiB', '3.00 MiB', '1,50 GiB', '80.00 GiB', '9e9 TiB'])


@given(st.tuples(*[_AMOUNTS] * 5), st.sampled_from(list(CASES.values())), st.integers(0, 400))
def test_impossible_figures_and_cut_messages_still_get_an_answer(amounts, case, cut):
    assert explain(case[0][:cut] + '\n' + classic(*amounts)).status in ('explained', 'unclear')


_FIGURES = st.sampled_from(
    ['0', '0.0', '1', '-1', '1e308', 'nan', '9' * 20, '9' * 5000, '\u0663', '']
)


@given(st.sampled_from(list(CASES.values())), st.randoms(use_true_random=False), _FIGURES, _FIGURES)
def test_any_figure_of_any_message_may_be_absurd(case, random, one, other):
    message = re.sub(r'\d[\d.]*', lambda old: random.choice([old[0], old[0], one, other]), case[0])
    json.dumps(explain(message).as_json(), allow_nan=False)
