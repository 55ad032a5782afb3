"""The report and `explain` on what the hooks really write."""

import traceback

import pytest

from mmoom import TrainingStopped
from mmoom.commands.report.runs import find_runs
from mmoom.commands.report.write import write_report
from tests.support.explaining import explain
from tests.support.runs import ALL_HOOKS


def test_a_skipped_sample_and_both_curves_reach_the_report(train, tmp_path):
    train('toy', ALL_HOOKS, iters=6, dataset=dict(faults={5: 'nan'}), work_dir=tmp_path)
    summary = write_report(tmp_path)
    assert '1 x non-finite: skipped' in summary
    assert 'Sample: data/image_0005.png' in summary and 'image_0004' not in summary
    assert {'loss', 'resident'} <= set(find_runs(tmp_path)[0].curves['train'])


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
