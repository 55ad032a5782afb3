"""The log's last lines and the report's first say the same: what to do, and about the weights."""

import html
import re
from pathlib import Path

import pytest

from mmoom.commands.report.write import PAGE_NAME, write_report
from mmoom.events.advice import Advice
from tests.support import faults
from tests.support.data import file_name
from tests.support.runs import ALL_HOOKS, EXACT, assert_same, stock_and_capped


def last_lines(run):
    """Those of the log, after a check that the page and the summary begin with them."""
    lines = run.log.rsplit('mmoom: ', 1)[1].replace('what to do next:\n', '').splitlines()
    summary = write_report(Path(run.runner.work_dir))
    page = html.unescape((Path(run.runner.work_dir) / PAGE_NAME).read_text(encoding='utf-8'))
    top = re.sub('</?code>', '`', page[: page.index('class="tally"')])
    assert lines and all(line in summary and line.split('. ', 1)[-1] in top for line in lines)
    return lines


def test_a_skipped_image_is_the_first_thing_to_fix(train):
    run = train('toy', ALL_HOOKS, dataset=dict(faults={3: 'nan'}))
    fix, exclude, time, weights = last_lines(run)
    assert exclude.startswith('2. To train without') and 'exclude.txt' in exclude
    assert fix.startswith(f'1. Fix or remove these samples: data/{file_name(3)}')
    assert time.startswith('Faults and their rescues took')
    assert weights == 'The weights are those of a run that never saw its 1 skipped batch.'
    assert_same(run.weights, train('toy', [faults.Omit([1])]).weights)


def test_an_exact_rescue_leaves_nothing_to_do(train):
    stock, run = stock_and_capped(train, 'toy', 0.7, size=64)
    *_, weights = last_lines(run)
    assert run.events('oom') and 'what to do next' not in run.log
    assert weights.startswith('The weights are those of a run without faults:')
    assert_same(run.weights, stock.weights)


def test_a_split_that_changed_the_update_is_said(train):
    run = train('toy', [*ALL_HOOKS, faults.AtMost(2)], batch=4)
    fix, *_, weights = last_lines(run)
    assert 'mmoom fit CONFIG' in fix
    assert weights == 'The weights differ from those of a run without faults: batches were split.'


def test_a_resumed_run_speaks_only_of_its_own_iterations_and_still_of_its_splits(train, tmp_path):
    hooks = [*ALL_HOOKS, dict(type='CheckpointHook', by_epoch=False, interval=2)]
    train('toy', [*hooks, faults.AtMost(2)], batch=4, iters=2, work_dir=tmp_path / 'first')
    resume = dict(resume=True, load_from=str(tmp_path / 'first' / 'iter_2.pth'))
    run = train('toy', [*ALL_HOOKS, faults.AtMost(2)], batch=4, **resume)
    assert last_lines(run)[-1].startswith('From iteration 3 on, the weights differ')


def test_a_resumed_run_still_says_that_its_plan_rounds_otherwise(train, without_offloading):
    settings = dict(changes=dict(dropout=0, frozen_norm=True), batch=8, size=64, iters=2)
    hooks = [EXACT, dict(type='CheckpointHook', by_epoch=False, interval=2)]
    _, first = stock_and_capped(train, 'toy', 0.3, hooks, **settings)
    resume = dict(settings, iters=3, resume=True, load_from=f'{first.runner.work_dir}/iter_2.pth')
    for run in (first, train('toy', [EXACT], **resume)):
        assert 'up to rounding' in last_lines(run)[-1]


def test_a_healthy_run_says_that_nothing_was_changed(train):
    assert last_lines(train('toy', ALL_HOOKS)) == [
        'The weights are those of a run without faults: mmoom changed no update.'
    ]


def test_a_run_that_trained_on_a_spike_is_not_called_free_of_faults(train):
    run = train(
        'toy',
        ALL_HOOKS,
        iters=14,
        dataset=dict(faults={25: 'bright'}),
        changes=dict(frozen_norm=True, depth=1),
    )
    _, _, fix, weights = last_lines(run)
    assert "dict(type='mmoom.DivergenceHook')" in fix and weights.endswith('trained on a spike.')


def test_a_scaled_learning_rate_is_a_change_and_needs_no_advice(train):
    (weights,) = last_lines(train('toy', [dict(type='DivergenceHook', lr_scale=0.25)]))
    assert weights.endswith('the learning rate was scaled.')


@pytest.mark.parametrize('hook', ['AutoBatchHook', 'MemoryLeakHook'])
def test_a_run_without_checks_for_nan_says_so(train, hook):
    (weights,) = last_lines(train('toy', [dict(type=hook)], dataset=dict(faults={3: 'nan'})))
    assert weights.startswith('The weights') and weights.endswith('nothing looked for NaN.')


def advice_on(*events):
    advice = Advice()
    for event in events:
        advice.add({'phase': 'train', 'iter': 1, **event})
    return advice


def test_samples_are_not_blamed_for_the_spikes_of_weights_that_had_diverged():
    def spike(at):
        samples = [dict(file=f'{at}.jpg', flaws=['a high loss'])]
        return dict(kind='divergence', action='skip', iter=at, samples=samples)

    rewind = dict(kind='divergence', action='rewind', iter=32, since=30, to=1)
    assert list(advice_on(spike(9), spike(30), spike(31), rewind).files) == ['9.jpg']


def test_a_stop_at_a_leak_names_the_fix_without_an_earlier_report():
    stop = dict(kind='leak', action='stop', holder='model.history', cause='holder')
    assert advice_on(stop).next_steps() == ['Clear or bound `model.history`, which keeps growing.']


def test_the_most_important_step_comes_first():
    flawed = [dict(file=f'{number}.jpg', flaws=['has NaN pixels']) for number in range(7)]
    steps = advice_on(
        dict(kind='oom', action='split', exact=False),
        dict(kind='leak', action='report', holder='model.history', cause='graph'),
        dict(kind='divergence', action='rewind', lr_scale=0.25, halvings=2, exact=False),
        dict(kind='non_finite', action='skip', samples=flawed),
        dict(kind='non_finite', action='stop', message='Too many skips.'),
    ).next_steps()
    words = ['Too many skips', '4.jpg (has NaN pixels); and 2 more', 'lr_scale=0.25', 'model.hist']
    assert [word in step for word, step in zip([*words, 'mmoom fit'], steps)] == [True] * 5


@pytest.mark.parametrize(
    'event',
    [
        dict(kind='non_finite', action='retry_fp32'),
        dict(kind='oom', action='skip', exact=False),
        dict(kind='data', action='leave_out'),
        dict(kind='rollback', action='incomplete', exact=False),
        dict(kind='oom', action='recompute', exact=False),
        dict(kind='from_a_later_release', action='mend', exact=False),
    ],
)
def test_no_inexact_step_passes_for_the_same_weights(event):
    assert 'differ' in advice_on(event).on_weights()
    assert advice_on(dict(event, phase='val')).on_weights() is None


def test_a_resume_that_lacked_state_is_not_known_to_have_changed_the_weights():
    assert 'may differ' in advice_on(dict(kind='resume', action='inexact')).on_weights()
