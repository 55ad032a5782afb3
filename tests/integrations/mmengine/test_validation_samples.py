"""Scores of a validation that has bad samples."""

import json
from pathlib import Path

import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.runner import Runner
from mmengine.structures import PixelData
from PIL import Image

from mmoom import TrainingStopped
from tests.support.data import Rectangles, file_name
from tests.support.runs import ALL_HOOKS, Call, assert_same, build
from tests.support.validating import HOOK, OnDisk, Seen, loader, validation

PLATEAU = dict(type='ReduceOnPlateauLR', monitor='test/acc', rule='greater', patience=0)
EARLY = dict(type='EarlyStoppingHook', monitor='test/acc', patience=1, min_delta=0.01)


@pytest.fixture
def validations(train, tmp_path):
    """One epoch for each item of `story`: its bad files, and its score."""

    def run(story, hooks=(), start=0, **more):
        dataset = OnDisk(tmp_path / 'val', 6)
        damage = Call(before_val=lambda runner: dataset.damage(*story[runner.epoch - 1][0]))
        given = validation(dataset, Seen([score for _, score in story[start:]]))
        best = dict(type='CheckpointHook', interval=1, save_best='auto', rule='greater')
        given.update(default_hooks=dict(checkpoint=best), work_dir=tmp_path / 'run', **more)
        return train('toy', [HOOK, damage, *hooks], iters=1, epochs=len(story), **given)

    return run


def best_epochs(run):
    return sorted(int(path.stem[-1]) for path in Path(run.runner.work_dir).glob('best*.pth'))


def rate_of(run):
    return run.runner.optim_wrapper.param_groups[0]['lr']


@pytest.mark.parametrize('first', [(), (1,)])
def test_a_score_on_other_samples_picks_no_best_checkpoint(validations, first):
    run = validations([(first, 0.5), ((2,), 0.9), (first, 0.6), ((2,), 0.9)])
    assert best_epochs(run) == [3]
    event = run.events('data', 'partial_score')[-1]
    assert (event['scored'], event['total'], event['steers']) == (5, 6, False)
    counts = run.runner.message_hub.get_scalar('val/scored_samples').data[0].tolist()
    assert counts[-3:] == [5, 6 - len(first), 5]


def test_it_steers_no_scheduler_and_no_early_stopping(validations):
    run = validations([((), 0.5), ((2,), 0.1), ((), 0.6)], [EARLY], param_scheduler=[PLATEAU])
    assert (run.runner.epoch, rate_of(run)) == (3, 1e-3)


def test_scores_that_lack_the_same_samples_steer_as_usual(validations):
    story = [((2,), 0.5), ((2,), 0.6), ((2,), 0.1), ((2,), 0.9)]
    run = validations(story, [EARLY], param_scheduler=[PLATEAU])
    assert (best_epochs(run), run.runner.epoch) == ([2], 3) and rate_of(run) < 1e-3


def test_once_the_files_are_repaired_the_comparison_starts_again(validations):
    run = validations([((2,), 0.9), ((), 0.5), ((), 0.6)], [EARLY], param_scheduler=[PLATEAU])
    assert (best_epochs(run), rate_of(run)) == ([1, 3], 1e-3)


def test_a_resumed_run_knows_the_samples_of_earlier_scores(validations):
    story = [((), 0.5), ((), 0.4), ((2,), 0.9)]
    validations(story[:2])
    assert best_epochs(validations(story, start=2, resume=True)) == [1]


def test_a_validation_without_any_sample_stops_the_run(validations):
    with pytest.raises((TrainingStopped, OSError)):
        validations([((), 0.5), (range(6), 0.9)])


def test_an_evaluator_that_may_count_by_position_gets_no_gaps(train, tmp_path):
    class ByDataset(Evaluator):
        def evaluate(self, size):
            return super().evaluate(size)

    (dataset := OnDisk(tmp_path, 4)).damage(1)
    given = dict(validation(dataset), val_evaluator=ByDataset([Seen()]))
    with pytest.raises(TrainingStopped, match=rf'ByDataset has its own.*{file_name(1)}'):
        train('toy', [HOOK], iters=1, **given)


@pytest.mark.parametrize(('epochs', 'workers'), [(2, 0), (None, 0), (2, 1)])
def test_one_loader_serves_training_and_validation(train, tmp_path, monkeypatch, epochs, workers):
    monkeypatch.setattr('time.sleep', lambda _: None)  # mmengine pauses between epochs

    def run(hooks, *bad):
        (dataset := OnDisk(tmp_path / 'data', 4)).damage(*bad)
        given = loader(dataset, num_workers=workers, persistent_workers=bool(workers))
        one, metric = Runner.build_dataloader(given, seed=0), Seen()
        loops = dict(train_dataloader=one, val_dataloader=one, val_evaluator=[metric], val_cfg={})
        done = train('toy', hooks, iters=4, epochs=epochs, val_interval=1, **loops)
        getattr(one._iterator, '_shutdown_workers', lambda: None)()
        return done.weights, metric.seen

    (weights, seen), (stock_weights, stock_seen) = run(ALL_HOOKS), run([])
    assert_same(weights, stock_weights)
    assert seen == stock_seen
    assert run(ALL_HOOKS, 1)[1] == [[0, 2, 3]] * len(seen)


class Overlap(Seen):
    def process(self, data_batch, data_samples):
        for sample in data_samples:
            sample['pred_sem_seg']['data'][sample['gt_sem_seg']['data']]
            super().process(data_batch, [sample])


def with_masks(packed):
    sample = packed['data_samples']
    sample.pred_sem_seg = PixelData(data=torch.zeros(1, 4, 4))
    sample.gt_sem_seg = PixelData(data=torch.ones(1, 4, 2 if sample.img_id == 3 else 4).bool())
    return packed


def masked(folder, *metrics):
    given = validation(OnDisk(folder, 6, transforms=[with_masks]), *metrics)
    return build('toy', ALL_HOOKS, work_dir=folder, iters=1, **given)


def test_a_mask_of_the_wrong_size_is_left_out_of_every_metric(tmp_path):
    first, second = Seen(), Overlap()
    second.prefix = 'other'
    (run := masked(tmp_path, first, second)).runner.train()
    assert first.seen == second.seen == [[0, 1, 2, 4, 5]]
    assert f'{file_name(3)} has a mask of 4x2' in run.events('data', 'leave_out')[0]['message']
    assert run.events('data', 'partial_score')[0]['scored'] == 5


def test_outside_training_it_is_named_and_nothing_is_left_out(tmp_path):
    with pytest.raises(TrainingStopped, match=f'{file_name(3)} has a mask of 4x2'):
        masked(tmp_path, Overlap()).runner.val()


def test_a_metric_that_takes_any_size_gets_every_sample(tmp_path):
    masked(tmp_path, metric := Seen()).runner.train()
    assert metric.seen == [list(range(6))]


def test_an_error_that_stays_without_that_sample_reaches_the_user(tmp_path):
    class Buggy(Seen):
        def process(self, data_batch, data_samples):
            {0: 0}[data_samples[0]['img_id']]

    with pytest.raises(KeyError):
        masked(tmp_path, Buggy()).runner.train()


def test_the_other_samples_of_that_batch_come_again_as_they_were(tmp_path):
    class Shifting(Overlap):
        def process(self, data_batch, data_samples):
            for sample in data_samples:
                sample['pred_sem_seg']['data'] += 1
                assert sample['pred_sem_seg']['data'].max() == 1
            super().process(data_batch, data_samples)

    masked(tmp_path, metric := Shifting()).runner.train()
    assert metric.seen == [[0, 1, 2, 4, 5]]


def test_a_batch_that_a_hook_takes_is_not_counted(validations):
    peek = Call(before_val_epoch=lambda runner: next(iter(runner.val_dataloader)))
    run = validations([((), 0.5), ((5,), 0.9)], [peek])
    assert best_epochs(run) == [1] and run.events('data', 'partial_score')[0]['scored'] == 5


class InFolders(OnDisk):
    """Every file has the same base name."""

    def damage(self, *bad):
        super().damage(*bad)
        for index in range(self.length):
            (self.folder / str(index)).mkdir(exist_ok=True)
            (self.folder / file_name(index)).replace(self.folder / str(index) / 'image.png')

    def __getitem__(self, index):
        Image.open(self.folder / str(index) / 'image.png').close()
        return Rectangles.__getitem__(self, index)


@pytest.mark.parametrize(('second', 'steers'), [(1, True), (2, False)])
def test_files_of_one_base_name_are_told_apart_and_may_move(train, tmp_path, second, steers):
    def damage(runner):
        dataset = runner.val_dataloader.dataset
        if runner.epoch == 2:
            dataset.folder = dataset.folder.rename(tmp_path / 'there')
        dataset.damage(1 if runner.epoch == 1 else second)

    given = validation(InFolders(tmp_path / 'here', 6), Seen())
    run = train('toy', [HOOK, Call(before_val=damage)], iters=1, epochs=2, **given)
    assert [event['steers'] for event in run.events('data', 'partial_score')] == [True, steers]


def test_a_metric_with_its_own_ground_truth_gets_no_gaps(train, tmp_path):
    (dataset := OnDisk(tmp_path, 4)).damage(1)
    (metric := Seen()).ann_file = 'val.json'
    with pytest.raises(TrainingStopped, match=rf'Seen holds the ground truth.*{file_name(1)}'):
        train('toy', [HOOK], iters=1, **validation(dataset, metric))


@pytest.mark.parametrize('has_file', [True, False])
def test_coco_takes_no_left_out_image_for_a_miss(train, tmp_path, has_file):
    coco = pytest.importorskip('mmdet.evaluation').CocoMetric

    class Perfect(coco):
        def process(self, data_batch, data_samples):
            box = [8.0, 8, 40, 40]
            found = dict(bboxes=torch.tensor([box]), scores=torch.ones(1), labels=torch.tensor([0]))
            same = dict(ori_shape=(64, 64), pred_instances=found)
            same.update(instances=[dict(bbox=box, bbox_label=0)])
            super().process(data_batch, [dict(same, img_id=one['img_id']) for one in data_samples])

    box = dict(category_id=1, bbox=[8, 8, 32, 32], area=1024, iscrowd=0)
    truth = dict(info={}, images=[dict(id=i) for i in range(4)], categories=[dict(id=1, name='x')])
    truth.update(annotations=[dict(box, id=i + 1, image_id=i) for i in range(4)])
    (file := tmp_path / 'val.json').write_text(json.dumps(truth))
    dataset, metric = OnDisk(tmp_path / 'val', 4), Perfect(str(file) if has_file else None)

    def damage(runner):
        metric.dataset_meta = dict(classes=['x'])
        dataset.damage(*[(1,), (), (2,)][runner.epoch - 1])

    given = validation(dataset, metric)
    run = train('toy', [HOOK, Call(before_val=damage)], iters=1, epochs=3, **given)
    assert run.runner.message_hub.get_scalar('val/coco/bbox_mAP').data[0].tolist() == [1, 1, 1]
