import pytest

from mmoom.commands.report.runs import find_runs
from mmoom.commands.report.summary import summarize
from tests.commands.report.sample_run import events_of, sample, write_eventful_run


def test_the_summary_counts_a_step_once_however_many_ranks_record_it(tmp_path):
    write_eventful_run(tmp_path)
    (run,) = find_runs(tmp_path)
    assert [line.strip() for line in summarize(run).splitlines()] == [
        'Run 20250301_090000: 2 ranks, recorded up to iteration 60',
        'Stopped at iteration 60.',
        'What to do:',
        '1. The run stopped. Memory is about to run out.',
        '2. Fix or remove these samples: data/flat.png (Box 1 has no area.). `mmoom check CONFIG` '
        'looks for others.',
        '3. Clear or bound `model.history`, which keeps growing.',
        '4. Evaluation batches did not fit. To spare the retries, add --cfg-options '
        'val_dataloader.batch_size=1',
        'Up to the stop, mmoom changed no update, but for 2 skipped batches.',
        '2 x non-finite: skipped',
        '1 x out of memory: recomputed',
        '1 x out of memory: split the batch',
        '1 x leak found',
        '1 x leak: stopped the run',
        'Leak: host memory on rank 1 grows by 4.0 MiB an iteration, and runs out near iteration '
        '2,000. Holder: model.history',
        'Plan: recompute 2 blocks (exact), iteration 20',
        'Plan: split the batch in 2 (approximate), val batch 3 after iteration 30',
        'Sample: data/flat.png: Box 1 has no area.',
    ]


@pytest.mark.parametrize('inside', ['', 'run', 'run/mmoom', 'run/mmoom/events_rank0.jsonl'])
def test_a_run_is_found_from_any_level(tmp_path, inside):
    events_of(tmp_path, 'run').write('loss', 'train', 7, 'sample', loss=1.0)
    assert [(run.name, run.last_iteration) for run in find_runs(tmp_path / inside)] == [('run', 7)]


def test_a_resumed_run_is_kept_apart_and_comes_first(tmp_path):
    for name, loss in ('20250301_090000', 2.0), ('20250302_090000', 1.0):
        events_of(tmp_path, name).write('loss', 'train', 5, 'sample', loss=loss)
    assert [run.curves['train']['loss'][0] for run in find_runs(tmp_path)] == [{5: 1}, {5: 2}]


def test_a_last_line_that_a_kill_cut_off_is_passed_over(tmp_path):
    events = events_of(tmp_path)
    for iteration in (1, 2):
        events.write('loss', 'train', iteration, 'sample', loss=1.0)
    events.path.write_bytes(events.path.read_bytes()[:-20])
    assert find_runs(tmp_path)[0].last_iteration == 1


def test_flawed_samples_come_first_then_those_that_recur_and_bystanders_not_at_all(tmp_path):
    events = events_of(tmp_path)
    for iteration, names in enumerate(['ab', 'cb', 'de'], 1):
        batch = [sample(name, flaws=['NaN pixels.'] * (name == 'e')) for name in names]
        events.write('non_finite', 'train', iteration, 'skip', samples=batch)
    assert [item.file for item in find_runs(tmp_path)[0].suspects] == list('ebac')


def test_only_a_sample_that_no_plan_fitted_is_blamed_for_memory(tmp_path):
    for action in ('recompute', 'skip'):
        events_of(tmp_path).write('oom', 'train', 1, action, samples=[sample(f'{action}.png')])
    summary = summarize(find_runs(tmp_path)[0])
    assert "skip.png: didn't fit in memory" in summary and 'recompute.png' not in summary


def test_growth_that_is_no_leak_is_not_called_one(tmp_path):
    events_of(tmp_path).write('leak', 'train', 9, 'report', gauge='device', cause='fragmentation')
    summary = summarize(find_runs(tmp_path)[0])
    assert summary.endswith('\n  1 x fragmentation grows') and 'leak' not in summary.lower()


def test_kinds_and_fields_from_a_later_mmoom_do_no_harm(tmp_path):
    events = events_of(tmp_path)
    events.write('stall', 'train', 1, 'wait', message='slow', samples=3)
    events.write('memory', 'train', 1, 'sample', host=5, note='text')
    (run,) = find_runs(tmp_path)
    assert '1 x stall: wait' in summarize(run)
    assert list(run.curves['train']) == ['host']


def test_a_malformed_event_is_named(tmp_path):
    events_of(tmp_path).write('oom', 'train', 1, 'skip', samples=['a.png'])
    with pytest.raises(ValueError, match=r'line 1 of events_rank0.jsonl: `samples`'):
        find_runs(tmp_path)


def test_a_file_far_larger_than_the_hooks_write_is_refused(tmp_path):
    with (tmp_path / 'events.jsonl').open('wb') as file:
        file.truncate(2**29)
    with pytest.raises(ValueError, match='over 256 MiB'):
        find_runs(tmp_path)


def test_a_file_name_cannot_drive_the_terminal(tmp_path):
    batch = [sample('\x1b[2Ja.png', flaws=['NaN pixels.'])]
    events_of(tmp_path).write('non_finite', 'train', 1, 'skip', samples=batch)
    assert 'Sample:  [2Ja.png' in summarize(find_runs(tmp_path)[0])


@pytest.mark.parametrize('kind, action', [('rollback', 'incomplete'), ('oom', 'recompute')])
def test_a_plan_is_not_called_exact_if_any_event_of_its_step_is_not(tmp_path, kind, action):
    plan = dict(recompute={'neck': 1}, parts=1)
    events_of(tmp_path).write('oom', 'train', 3, 'recompute', plan=plan, exact=True)
    events_of(tmp_path, rank=1).write(kind, 'train', 3, action, plan=plan, exact=False)
    summary = summarize(find_runs(tmp_path)[0])
    assert '(approximate)' in summary and '(exact)' not in summary


def test_only_true_counts_as_exact(tmp_path):
    events_of(tmp_path).write('oom', 'train', 3, 'split', plan=dict(parts=2), exact='False')
    assert '(exactness not recorded)' in summarize(find_runs(tmp_path)[0])


def test_an_incomplete_rollback_is_listed(tmp_path):
    fields = dict(message='`ema` stays changed.', names=['ema'], exact=False)
    events_of(tmp_path).write('rollback', 'train', 3, 'incomplete', **fields)
    (run,) = find_runs(tmp_path)
    assert '1 x rollback: left something changed' in summarize(run)
    assert [item.message for item in run.timeline] == ['`ema` stays changed.']


def test_a_stop_does_not_give_one_ranks_leak_to_the_others(tmp_path):
    for rank, holder in enumerate('ab'):
        events = events_of(tmp_path, rank=rank)
        events.write('leak', 'train', 9, 'report', gauge='heap', holder=holder, ranks=[rank])
        events.write('leak', 'train', 9, 'stop', gauge='heap', holder='a', ranks=[0, 1])
    assert list(find_runs(tmp_path)[0].leaks) == [('heap', 0, 'a'), ('heap', 1, 'b')]


def test_a_stop_before_the_first_iteration_is_not_called_evaluation(tmp_path):
    events_of(tmp_path).write('error', 'train', 0, 'stop')
    assert 'evaluation' not in summarize(find_runs(tmp_path)[0])
