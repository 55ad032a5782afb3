"""The report and `explain` on what the hooks really write."""

import traceback
from pathlib import Path

import pytest

from mmoom import TrainingStopped
from mmoom.commands.report.runs import find_runs
from mmoom.commands.report.write import write_report
from tests.support import faults
from tests.support.explaining import explain
from tests.support.runs import ALL_HOOKS, stock_and_capped


def test_a_skipped_sample_and_both_curves_reach_the_report(train, tmp_path):
    train('toy', ALL_HOOKS, iters=6, dataset=dict(faults={5: 'nan'}), work_dir=tmp_path)
    summary = write_report(tmp_path)
    assert '1 x non-finite: skipped' in summary
    assert 'Sample: data/image_0005.png' in summary and 'image_0004' not in summary
    assert {'loss', 'resident'} <= set(find_runs(tmp_path)[0].curves['train'])


def test_steps_that_ran_with_a_remembered_plan_are_counted(train, without_offloading):
    _, run = stock_and_capped(train, 'toy', 0.7, size=64, iters=6)
    assert len(run.events('oom', 'recompute')) == 1
    assert '6 x out of memory: recomputed' in write_report(Path(run.runner.work_dir))


def test_split_batches_are_counted_in_training_and_in_validation(train, tmp_path):
    hooks = [*ALL_HOOKS, faults.AtMost(2), faults.AtMostInValidation(2)]
    train('toy', hooks, batch=4, iters=3, val=dict(length=8, batch=4), work_dir=tmp_path)
    assert '5 x out of memory: split the batch' in write_report(tmp_path)


def test_a_bad_sample_is_counted_in_each_epoch(train, tmp_path):
    train('toy', ALL_HOOKS, epochs=3, batch=4, dataset=faults.unreadable([5]), work_dir=tmp_path)
    assert '3 x bad data: left samples out' in write_report(tmp_path)


@pytest.mark.parametrize(
    'hook, dataset, cause',
    [
        (dict(type='NaNSkipHook'), dict(faults=dict.fromkeys(range(400), 'nan')), 'non-finite'),
        (dict(type='AutoBatchHook', memory_limit='1MiB'), dict(size=256), 'process-cap'),
    ],
)
def test_a_run_that_the_hooks_stop_is_explained_and_reported(train, tmp_path, hook, dataset, cause):
    with pytest.raises(TrainingStopped) as stop:
        train('toy', [hook], iters=200, dataset=dataset, work_dir=tmp_path)
    printed = ''.join(traceback.format_exception_only(TrainingStopped, stop.value))
    assert explain(printed).causes == [cause]
    assert 'Stopped at iteration' in write_report(tmp_path)
