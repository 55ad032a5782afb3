"""The processes of a run that was restarted are shown as one run."""

import gc
import math
import time

import pytest
import torch

from mmoom.commands.report.runs import find_runs
from mmoom.commands.report.summary import tally
from mmoom.commands.report.write import PAGE_NAME, write_report
from mmoom.events.file import EventFile
from tests.commands.report.sample_run import events_of, sample
from tests.support.resumable import FIVE_HOOKS, RESUME, Kill, Setup
from tests.support.small import guard_for, network

ELSEWHERE = dict(host='node7', pid=1)


def write_process(folder, name, first, last, continues=None, skips=(), how=None, loss=1.0):
    events = events_of(folder, name)
    events.write('run', 'train', first - 1, 'start', process=ELSEWHERE)
    if continues:
        action = 'exact' if first > 1 else 'start_over'
        events.write('resume', 'train', first, action, continues=continues)
    for at in range(first, last + 1):
        if at in skips:
            flawed = [sample(f'{at}.png', flaws=['NaN pixels'])]
            events.write('non_finite', 'train', at, 'skip', message=f'in {name}', samples=flawed)
        events.write(
            'loss', 'train', at, 'sample', loss=loss, steps={'oom/recompute': at - first + 1}
        )
    if how:
        events.write('run', 'train', last, 'end', how=how)
    return events


@pytest.mark.parametrize('hooks', [[RESUME], FIVE_HOOKS], ids=['alone', 'five'])
def test_a_signal_and_an_exact_resume_leave_nothing_to_do(tmp_path, hooks):
    setup = Setup(epochs=2)
    with pytest.raises(SystemExit):
        setup.train(tmp_path, hooks, {('step', 7): Kill()})
    _, ending, _, todo, *_ = write_report(tmp_path).splitlines()
    assert ending == '  Saved and stopped after iteration 7, since it got SIGTERM.'
    assert todo.startswith('  1. The run got SIGTERM') and '--resume' in todo

    setup.train(tmp_path, hooks, resume=True)
    summary = write_report(tmp_path)
    title, ending, weights, *_ = summary.splitlines()
    assert title.endswith('1 rank, 1 restart, recorded up to iteration 10')
    assert ending == '  Finished after iteration 10.'
    assert weights.startswith('  The weights are those of a run without faults')
    assert 'SIGTERM. The next went on after iteration 7.' in summary
    page = (tmp_path / PAGE_NAME).read_text(encoding='utf-8')
    assert page.count('<section') == 1 and 'Restarts' in page and 'SystemExit' not in page
    assert (
        max(tmp_path.glob('*/*.log'))
        .read_text()
        .endswith(
            'mmoom: From iteration 8 on, mmoom changed no update.\n'
            '`mmoom report WORK_DIR` also covers the run before its restart.\n'
        )
    )


@pytest.mark.parametrize('inside', ['', 'a', 'b/mmoom', 'c'])
def test_iterations_that_were_trained_twice_count_once(tmp_path, inside):
    write_process(tmp_path, 'a', 1, 8, skips=[2, 6, 7], loss=3.0)
    write_process(tmp_path, 'b', 6, 9, 'a', skips=[6], loss=2.0)
    write_process(tmp_path, 'c', 5, 10, 'b', skips=[6], how='finished')
    (run,) = find_runs(tmp_path / inside)
    assert (run.name, run.ending.how) == ('a to c', 'finished')
    assert [(one.ending.how, one.resumed_after) for one in run.restarts] == [
        ('killed', 5),
        ('killed', 4),
    ]
    assert list(run.curves['train']['loss'][0].values()) == [3.0] * 4 + [1.0] * 6
    counts = {'non-finite: skipped': 2, 'resumed exactly': 2, 'out of memory: recomputed': 10}
    assert tally(run) == counts
    assert list(run.samples) == list(run.advice.files) == ['2.png', '6.png']
    assert run.advice.on_weights().endswith('a run that never saw its 2 skipped batches.')


def test_a_log_folder_brings_no_other_run_with_it(tmp_path):
    for name in 'ab':
        write_process(tmp_path, name, 1, 2)
    assert [run.name for run in find_runs(tmp_path / 'a')] == ['a']


@pytest.mark.parametrize('first, differs', [(5, True), (3, False), (1, False)])
def test_a_change_to_the_weights_counts_unless_a_restart_undid_it(tmp_path, first, differs):
    events = write_process(tmp_path, 'a', 1, 4)
    events.write('worker', 'train', 3, 'replace', exact=False)
    write_process(tmp_path, 'b', first, 6, 'a', how='finished')
    (run,) = find_runs(tmp_path)
    assert run.advice.on_weights().startswith(f'The weights {"differ" if differs else "are"} ')
    assert tally(run)['dead worker: replaced'] == 1


def test_what_ended_an_earlier_process_needs_no_advice(tmp_path):
    events = write_process(tmp_path, 'a', 1, 4)
    events.write('checkpoint', 'train', 4, 'keep', message='--resume goes on.')
    events.write('data', 'val', 1, 'stop', message='A bad file.')
    events.write('run', 'train', 4, 'end', how='stopped')
    write_process(tmp_path, 'b', 5, 6, 'a', how='finished')
    assert 'What to do' not in write_report(tmp_path)


def test_a_run_whose_earlier_folder_is_gone_claims_nothing_about_it(tmp_path):
    events_of(tmp_path, 'b').write('process', 'train', 9, 'died')
    write_process(tmp_path, 'b', 5, 6, 'a', how='finished')
    summary = write_report(tmp_path)
    assert 'up to iteration 6' in summary
    assert 'From iteration 5 on, mmoom changed no update.' in summary


def test_processes_that_name_each_other_are_still_shown(tmp_path):
    for name, continues in ('ab', 'ba', 'cc'):
        write_process(tmp_path, name, 2, 3, continues)
    assert sorted(len(run.processes) for run in find_runs(tmp_path)) == [1, 2]


@pytest.mark.parametrize(
    'kind, action, words',
    [
        ('leak', 'restart', 'after iteration 4, to restart without its leak. It has not restarted'),
        ('signal', 'stop', 'Stopped by a signal without saving.'),
    ],
)
def test_a_planned_end_is_not_called_an_interruption(tmp_path, kind, action, words):
    write_process(tmp_path, 'a', 1, 4, how='interrupted').write(kind, 'train', 4, action)
    assert words in find_runs(tmp_path)[0].ending.sentence


@pytest.mark.parametrize('at', [3, 5])
def test_a_hang_is_part_of_the_ending_only_if_no_step_came_after_it(tmp_path, at):
    write_process(tmp_path, 'a', 1, 4).write('hang', 'train', at, 'report', message='Waiting.')
    (run,) = find_runs(tmp_path)
    assert run.ending.sentence.endswith('Waiting.') == (at == 5) and not run.advice.next_steps()


def test_each_sample_that_kills_workers_is_named(tmp_path):
    for name in ('a.jpg', 'b.jpg'):
        events_of(tmp_path).write('worker', 'train', 1, 'leave_out', sample=name)
    summary = write_report(tmp_path)
    assert '1. Repair or remove a.jpg' in summary and '2. Repair or remove b.jpg' in summary


def train_with_guard(folder, batches, bad=None, state=None):
    model = network()
    guard = guard_for(model, log_dir=folder)
    if state:
        guard.load_state_dict(state)
    states = {}
    for at in batches:
        guard.step(lambda x: model(x).sum(), torch.full((2, 16), math.nan if at == bad else 1.0))
        states[at] = guard.state_dict()
    return guard, states


def test_a_guard_that_starts_anew_in_the_same_folder_is_a_run_of_its_own(tmp_path):
    earlier = train_with_guard(tmp_path, range(1, 7), bad=5)
    train_with_guard(tmp_path, range(1, 4))
    del earlier  # as late as in a notebook
    gc.collect()
    for path in (tmp_path, tmp_path / 'mmoom' / 'events_rank0.jsonl'):
        second, first = find_runs(path)
        assert (first.name, second.name) == (f'{tmp_path.name} (1)', f'{tmp_path.name} (2)')
        assert (first.last_iteration, second.last_iteration) == (6, 3)
        assert first.advice.steps['skipped'] == {5} and not second.advice.steps['skipped']
        assert first.ending.sentence.startswith('Ended after iteration 6')


def test_a_guard_that_resumes_in_the_same_folder_drops_the_steps_that_it_trains_again(tmp_path):
    _, states = train_with_guard(tmp_path, range(1, 7), bad=5)
    train_with_guard(tmp_path, range(4, 9), state=states[3])
    (run,) = find_runs(tmp_path)
    assert run.last_iteration == 8 and [one.resumed_after for one in run.restarts] == [3]
    assert not run.advice.steps['skipped']


def test_each_ranks_events_go_to_the_run_that_started_with_them(tmp_path, monkeypatch):
    for number, ranks in enumerate([2, 1, 3]):
        monkeypatch.setattr(time, 'time', lambda now=1000.0 * number: now)
        for rank in range(ranks):
            events = EventFile(tmp_path / 'mmoom', rank)
            events.write('run', 'train', 0, 'start', process=dict(pid=number), config=False)
            events.write('loss', 'train', 1, 'sample', loss=float(number))
    assert [run.curves['train']['loss'] for run in find_runs(tmp_path)] == [
        {0: {1: 2.0}, 1: {1: 2.0}, 2: {1: 2.0}},
        {0: {1: 1.0}},
        {0: {1: 0.0}, 1: {1: 0.0}},
    ]
