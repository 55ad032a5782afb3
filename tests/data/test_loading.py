"""A sample that can't be loaded is left out and named. Any other error reaches the user."""

import pickle
from pathlib import Path

import pytest
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS

from mmoom import TrainingStopped
from mmoom.commands.report.write import write_report
from mmoom.data.loading import TolerantDataset
from mmoom.integrations.mmengine.private import started_iterator
from tests.support import faults
from tests.support.image_files import cut, write_set
from tests.support.runs import Call, assert_same

HOOK = dict(type='NaNSkipHook')


@DATA_SAMPLERS.register_module(force=True)
class OwnSampler(DefaultSampler):
    pass


@pytest.fixture
def train(train):
    """A worker that is left to the garbage collector takes five seconds to end."""
    runners = []
    yield lambda model, hooks=(), **more: train(
        model, [*hooks, Call(before_run=runners.append)], **more
    )
    for runner in runners:
        getattr(started_iterator(runner.train_loop), '_shutdown_workers', lambda: None)()


def loader(dataset, batch=2, workers=0, sampler='DefaultSampler', **more):
    sampler = dict(type=sampler, **{'shuffle': False, **more.pop('order', {})})
    return dict(dataset=dataset, batch_size=batch, num_workers=workers, sampler=sampler, **more)


class Without(faults.AroundStep):
    """The reference: these files never reach the model."""

    def __init__(self, *names):
        super().__init__()
        self.names = names

    def around(self, runner, step, data, optim_wrapper):
        kept = [not s.img_path.endswith(self.names) for s in data['data_samples']]
        data = {key: [v for v, keep in zip(data[key], kept) if keep] for key in data}
        return step(data, optim_wrapper=optim_wrapper)


@pytest.mark.parametrize(
    ('workers', 'sampler', 'loop'),
    [
        (0, 'OwnSampler', {}),
        (1, 'InfiniteSampler', {}),
        (1, 'OwnSampler', dict(epochs=1)),
        (1, 'OwnSampler', {}),  # its workers run before any hook, and can't be replaced
    ],
)
def test_damaged_and_missing_files_are_left_out_and_named(train, tmp_path, workers, sampler, loop):
    settings = dict(train_dataloader=loader(write_set(tmp_path), 2, workers, sampler), **loop)
    reference = train('toy', [Without('3.png', '4.png')], **settings)
    cut(tmp_path / '3.png')
    (tmp_path / '4.png').unlink()
    run = train('toy', [HOOK], **settings)
    assert_same(run.weights, reference.weights)
    assert [
        (event['iter'], sample['file'], sample['flaws'])
        for event in run.events('data', 'leave_out')
        for sample in event['samples']
    ] == [
        (2, str(tmp_path / '3.png'), ["a file that can't be decoded"]),
        (3, str(tmp_path / '4.png'), ['a file that is missing']),
    ]
    assert '2 x bad data: left samples out' in write_report(Path(run.runner.work_dir))


def test_a_batch_that_is_lost_whole_is_skipped(train, tmp_path):
    settings = dict(train_dataloader=loader(write_set(tmp_path), 1))
    reference = train('toy', [faults.Omit({2})], **settings)
    cut(tmp_path / '2.png')
    run = train('toy', [HOOK], **settings)
    assert_same(run.weights, reference.weights)
    assert any(one['file'].endswith('2.png') for one in run.events('data', 'skip')[0]['samples'])


def test_replaced_workers_draw_the_same_samples_and_random_numbers(train, tmp_path):
    dataset = write_set(tmp_path, noise=True)
    given = loader(dataset, 2, 1, 'InfiniteSampler', order=dict(shuffle=True))
    run = train('toy', [HOOK], train_dataloader=given)
    assert_same(run.weights, train('toy', train_dataloader=given).weights)
    assert type(run.runner.train_dataloader.dataset).__name__ == 'Pictures'


def test_mmdets_batches_by_aspect_ratio_keep_their_order_with_new_workers(train, tmp_path):
    pytest.importorskip('mmdet.datasets')
    dataset = write_set(tmp_path, changes={i: dict(width=9) for i in (0, 3, 7)})
    batches = dict(type='mmdet.AspectRatioBatchSampler')
    settings = dict(
        train_dataloader=loader(dataset, 2, 1, 'InfiniteSampler', batch_sampler=batches)
    )
    reference = train('toy', [Without('4.png')], **settings)
    cut(tmp_path / '4.png')
    assert_same(train('toy', [HOOK], **settings).weights, reference.weights)


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('sampler', ['DefaultSampler', 'OwnSampler'])
def test_a_bug_in_a_transform_reaches_the_user(train, tmp_path, workers, sampler):
    dataset = write_set(tmp_path, changes={3: dict(seg_map_path='never_opened.png')}, bug=3)
    with pytest.raises(KeyError, match='a bug'):
        train('toy', [HOOK], train_dataloader=loader(dataset, 2, workers, sampler))


@pytest.mark.parametrize('workers', [0, 1])
def test_a_wrong_folder_is_the_users_own_error(train, tmp_path, workers):
    dataset = dict(write_set(tmp_path), data_prefix=dict(img_path='elsewhere'))
    with pytest.raises(FileNotFoundError, match='elsewhere'):
        train('toy', [HOOK], train_dataloader=loader(dataset, workers=workers))


@pytest.mark.slow
def test_a_folder_that_lacks_many_files_stops_the_run_with_advice(train, tmp_path):
    dataset = write_set(tmp_path)
    (tmp_path / '3.png').unlink()
    with pytest.raises(
        TrainingStopped, match=r'20 of the last 156 samples.*is missing.*data_prefix'
    ):
        train('toy', [HOOK], iters=100, train_dataloader=loader(dataset))


def test_validation_goes_on_without_a_damaged_file(train, tmp_path):
    given = loader(write_set(tmp_path, 4), batch=1)
    cut(tmp_path / '1.png')
    validation = dict(val_dataloader=given, val_evaluator=dict(type='Predictions'), val_cfg={})
    run = train('toy', [HOOK], iters=1, **validation)
    seen = run.runner.val_evaluator.metrics[0].seen
    assert [sample['img_path'][-5:] for sample in seen] == ['0.png', '2.png', '3.png']
    (event,) = run.events('data', 'leave_out')
    assert (event['phase'], event['iter']) == ('val', 2)
    assert [Path(one['file']).name for one in event['samples']] == ['1.png']


def test_the_stand_in_for_a_dataset_reaches_a_spawned_worker():
    copied = pickle.loads(pickle.dumps(TolerantDataset([4, 5])))
    assert type(copied) is TolerantDataset and isinstance(copied, list) and copied[1] == 5
