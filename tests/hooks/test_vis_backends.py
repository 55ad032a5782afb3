"""Other tools read a guarded run's scalars as they read a stock run's."""

import itertools
import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support import card, devices
from tests.support.excluding import loading
from tests.support.image_files import cut, write_set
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


@pytest.fixture
def faulty(tmp_path):
    """Ten files in order. The sixth has a label that is no class, and the ninth is damaged."""
    wrong = dict(instances=[dict(bbox=[2.0, 3.0, 12.0, 13.0], bbox_label=7)])
    settings = loading(write_set(tmp_path / 'set', count=10, changes={5: wrong}))
    settings['train_dataloader']['sampler']['shuffle'] = False
    cut(tmp_path / 'set/8.png')
    return settings


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, 'wandb', stand_in := mock.MagicMock())
    return stand_in


@pytest.mark.parametrize('prefix', ['', 'train/'])
def test_counters_start_at_zero_but_stay_off_the_log_until_a_fault(logged, faulty, prefix):
    processor = dict(log_with_hierarchy=bool(prefix))
    run = logged(HOOKS, dict(type='LocalVisBackend'), log_processor=processor, **faulty)
    lines = (Path(run.runner.log_dir) / 'vis_data' / 'scalars.json').read_text().splitlines()
    records = list(map(json.loads, lines))
    assert [record[f'{prefix}bad_samples'] for record in records] == [0, 1, 2, 3]
    assert all(records[0].keys() == record.keys() for record in records)
    assert records[-1][f'{prefix}rewinds'] == records[-1][f'{prefix}split_batches'] == 0
    assert run.log.count('bad_samples: ') == 3 and 'rewinds: ' not in run.log


def test_tensorboard_gets_each_fault_and_its_picture(logged, faulty):
    reader = pytest.importorskip('tensorboard.backend.event_processing.event_accumulator')
    run = logged(HOOKS, dict(type='TensorboardVisBackend'), **faulty)
    stored = reader.EventAccumulator(f'{run.runner.log_dir}/vis_data').Reload()
    (picture,) = stored.Images('mmoom/samples/01_5')
    assert (picture.step, picture.width, len(stored.Tags()['images'])) == (3, 320, 1)
    for number, (step, file) in enumerate([(3, b'5.png'), (5, b'8.png')], 1):
        (text,) = stored.Tensors(f'mmoom/faults/00{number}/text_summary')
        assert text.step == step and file in text.tensor_proto.string_val[0]


def test_mlflow_gets_each_fault_and_its_picture(logged, faulty, monkeypatch):
    monkeypatch.setenv('MLFLOW_DISABLE_TELEMETRY', 'true')
    mlflow = pytest.importorskip('mlflow')
    try:
        logged(HOOKS, dict(type='MLflowVisBackend', exp_name=f'exp{next(_NAMES)}'), **faulty)
    finally:
        mlflow.end_run()
    folder = f'{mlflow.last_active_run().info.artifact_uri}/mmoom'
    assert re.search(r'(?s)5\.png.*8\.png', mlflow.artifacts.load_text(f'{folder}/faults.txt'))
    assert mlflow.artifacts.load_image(f'{folder}/samples/01_5.png').size == (320, 240)


def test_wandb_gets_faults_within_the_loggers_own_steps(logged, faulty, wandb):
    logged(HOOKS, dict(type='WandbVisBackend'), **faulty)
    calls = [(call.args[0], call.kwargs['commit']) for call in wandb.log.call_args_list]
    assert ['lr' in values for values, commits in calls if commits] == [True] * 4
    ours = [sorted(values) for values, commits in calls if not commits]
    assert ours[:2] == [['mmoom/faults', 'mmoom/samples/01_5'], ['mmoom/faults']]
    assert re.search(r'(?s)5\.png.*8\.png', wandb.Html.call_args.args[0])


def test_a_healthy_run_sends_no_fault(logged, wandb):
    logged(HOOKS, dict(type='WandbVisBackend'))
    assert wandb.log.call_count == 4


def test_a_backend_that_fails_is_left_alone_and_training_goes_on(logged, faulty, wandb):
    wandb.Html.side_effect = ConnectionError
    run = logged(HOOKS, dict(type='WandbVisBackend'), **faulty)
    assert run.runner.iter == 10 and wandb.Html.call_count == 1
    assert run.log.count('could not show a fault in WandbVisBackend') == 1


@pytest.mark.slow
def test_many_faults_send_a_bounded_amount(logged, tmp_path, wandb):
    wrong = dict(instances=[dict(bbox=[2.0, 3.0, 12.0, 13.0], bbox_label=7)])
    dataset = write_set(tmp_path / 'set', count=50, changes=dict.fromkeys(range(1, 50, 2), wrong))
    settings = loading(dataset)
    settings['train_dataloader']['sampler']['shuffle'] = False
    hook = dict(type='NaNSkipHook', max_share=1)
    run = logged([hook], dict(type='WandbVisBackend'), **settings)
    page = wandb.Html.call_args.args[0]
    assert len(run.events('data', 'leave_out')) == 25 and 'only in the log' in page
    assert page.count('[data/leave_out]') == wandb.Image.call_count == 20
