"""Other tools read a guarded run's scalars as they read a stock run's."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch

from tests.support import card, devices
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call

HOOKS = [*ALL_HOOKS, DIVERGENCE]
GAUGE = 'mmoom/memory/resident'
_NAMES = itertools.count()


@pytest.fixture
def logged(train, tmp_path):
    """Two epochs of five iterations, logged after the second and fourth of each."""

    (tmp_path / 'artifacts').mkdir()

    def run(hooks, backend, **settings):
        return train(
            'toy',
            hooks,
            iters=5,
            epochs=2,
            visualizer=dict(type='Visualizer', name=f'vis{next(_NAMES)}', vis_backends=[backend]),
            default_hooks=dict(checkpoint=None, logger=dict(type='LoggerHook', interval=2)),
            cfg=dict(work_dir=str(tmp_path / 'artifacts')),
            **settings,
        )

    return run


def assert_only_adds(guarded, stock):
    """Each has its values by name and step. Times and memory differ from run to run."""
    for name, values in stock.items():
        is_measured = name.endswith(('time', 'memory'))
        assert list(guarded[name]) == list(values) and (is_measured or guarded[name] == values)
    assert list(guarded[GAUGE]) == list(stock['loss']) == [2, 4, 7, 9]
    assert ('memory' in stock) == (devices.name() != 'cpu')


@pytest.mark.parametrize('hierarchy', [False, True])
def test_our_values_are_in_the_loggers_own_records(logged, hierarchy):
    def records(hooks):
        settings = dict(val=dict(length=4), log_processor=dict(log_with_hierarchy=hierarchy))
        run = logged(hooks, dict(type='LocalVisBackend'), **settings)
        lines = (Path(run.runner.log_dir) / 'vis_data' / 'scalars.json').read_text().splitlines()
        return run, list(map(json.loads, lines))

    (_, stock), (run, guarded) = records([]), records(HOOKS)
    assert [record['step'] for record in guarded] == [record['step'] for record in stock]
    assert all(set(theirs) <= set(ours) for ours, theirs in zip(guarded, stock))
    read = {event['iter']: event['resident'] / 2**20 for event in run.events('memory')}
    plotted = [(record['step'], record[GAUGE]) for record in guarded if GAUGE in record]
    assert plotted == [(step, read[step]) for step in (2, 4, 7, 9)]
    assert GAUGE not in run.log
    assert 'get_log_after_iter' not in vars(run.runner.log_processor)


def test_tensorboard(logged):
    reader = pytest.importorskip('tensorboard.backend.event_processing.event_accumulator')

    def scalars(hooks):
        run = logged(hooks, dict(type='TensorboardVisBackend'))
        stored = reader.EventAccumulator(f'{run.runner.log_dir}/vis_data').Reload()
        names = stored.Tags()['scalars']
        return {name: {one.step: one.value for one in stored.Scalars(name)} for name in names}

    assert_only_adds(scalars(HOOKS), scalars([]))


def test_mlflows_file_store(logged, monkeypatch):
    monkeypatch.setenv('MLFLOW_DISABLE_TELEMETRY', 'true')
    mlflow = pytest.importorskip('mlflow')

    def scalars(hooks):
        try:
            logged(hooks, dict(type='MLflowVisBackend', exp_name=f'exp{next(_NAMES)}'))
        finally:
            mlflow.end_run()
        client, run = mlflow.MlflowClient(), mlflow.last_active_run()
        return {
            name: {one.step: one.value for one in client.get_metric_history(run.info.run_id, name)}
            for name in run.data.metrics
        }

    assert_only_adds(scalars(HOOKS), scalars([]))


@card.needs_cuda
def test_the_logged_peak_of_memory_includes_the_first_step(logged):
    """Measuring the headroom resets the counter that LoggerHook reads."""
    heavy = Call(after_train_iter=lambda r: r.iter or torch.empty(50 * 2**18, device='cuda'))
    log = logged([*HOOKS, heavy], dict(type='LocalVisBackend')).log
    first, *later = map(int, re.findall(r'  memory: (\d+)', log))
    assert first >= 50 and all(peak < first - 40 for peak in later)
