"""Targets that would raise an error or ruin the device never reach it. Others train as before."""

import pytest
import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from torch import nn

from mmoom import TrainingStopped
from tests.support import devices, faults, syncs
from tests.support.bad_data import Without
from tests.support.data import file_name
from tests.support.runs import Call, assert_same
from tests.support.toy import Toy

HOOK = dict(type='NaNSkipHook')


@MODELS.register_module(force=True)
class CountingCalls(Toy):
    """Its head has `num_classes`, as the toolboxes' heads do. `reads` is what the loss uses."""

    def __init__(self, num_classes=3, reads='labels', pooled_norm=False, ignores=-100):
        super().__init__(dropout=0.0, depth=1)
        self.head = nn.Linear(8, num_classes)
        self.head.num_classes, self.reads, self.ignores = num_classes, reads, ignores
        self.norm = nn.BatchNorm1d(8) if pooled_norm else nn.Identity()

    def forward(self, inputs, data_samples, mode):
        features = self.backbone(inputs)
        if self.reads == 'masks':
            masks = torch.cat([sample.gt_sem_seg.data for sample in data_samples])
            scores = self.head(features.movedim(1, 3)).movedim(3, 1)
            return dict(loss=F.cross_entropy(scores, masks, ignore_index=255))
        scores = self.head(self.norm(features.mean((2, 3))))
        if self.reads == 'boxes':  # as YOLOv3 finds a box's cell
            cells = torch.stack([s.gt_instances.bboxes[0, 0] for s in data_samples]).long()
            return dict(loss=features[:, 0, 0, cells].mean() + scores.mean())
        labels = torch.stack([sample.gt_instances.labels[0] for sample in data_samples])
        return dict(
            loss=F.cross_entropy(
                scores, labels * (self.reads == 'labels'), ignore_index=self.ignores
            )
        )


def changed(change, *ids):
    def transform(packed):
        if not ids or packed['data_samples'].img_id in ids:
            change(packed['data_samples'])
        return packed

    return transform


def labelled(value, *ids):
    return changed(lambda sample: sample.gt_instances.labels.fill_(value), *ids)


def masked(value, *ids, side=16):
    def add(sample):
        sample.gt_sem_seg = PixelData(data=torch.zeros(1, side, side, dtype=torch.long))
        sample.gt_sem_seg.data[0, 0, :2] = torch.tensor([255, value])

    return changed(add, *ids)


def moved(value, *ids):
    return changed(lambda sample: sample.gt_instances.bboxes.add_(value), *ids)


def counted(train, hooks, transforms=(), model=None, **settings):
    model = dict(type='CountingCalls', **(model or {}))
    return train(model, hooks, dataset=dict(transforms=transforms), **settings)


@pytest.mark.parametrize(
    ('model', 'transforms', 'flaw'),
    [
        ({}, [labelled(3, 3)], 'the label 3 (the classes are 0 to 2)'),
        ({}, [labelled(-1, 3)], 'the label -1 (the classes are 0 to 2)'),
        (
            dict(num_classes=2),
            [labelled(1), labelled(2, 3)],
            'the label 2 (the classes are 0 to 1)',
        ),
        (dict(reads='masks'), [masked(2), masked(300, 3)], 'the mask value 300 (the classes are 0'),
        (dict(reads='masks'), [masked(2), masked(2, 3, side=8)], 'a mask of shape (1, 8, 8)'),
        (dict(reads='boxes'), [moved(torch.nan, 3)], 'a non-finite box'),
        (dict(reads='boxes'), [moved(40, 3)], 'a box outside the image'),
    ],
)
def test_a_sample_whose_targets_would_raise_is_left_out(train, model, transforms, flaw):
    run = counted(train, [HOOK], transforms, model, optim=dict(accumulative_counts=2))
    reference = counted(train, [Without(3)], transforms, model, optim=dict(accumulative_counts=2))
    assert_same(run.weights, reference.weights)
    (event,) = run.events('data', 'leave_out')
    assert event['iter'] == 2 and f'{file_name(3)} has {flaw}' in event['message']


def test_a_label_of_no_class_that_the_model_ignores_trains_and_hides_no_other(train):
    model, transforms = dict(ignores=99), [labelled(99, *range(0, 45, 3)), labelled(7, 40)]
    run = counted(train, [HOOK], transforms, model, iters=15, batch=3)
    assert_same(
        run.weights, counted(train, [Without(40)], transforms, model, iters=15, batch=3).weights
    )
    assert [event['iter'] for event in run.events('data', 'leave_out')] == [14]
    assert run.log.count('has the label 99 (the classes are 0 to 2). The model takes that') == 1


@pytest.mark.parametrize('at', [0, 2])
@pytest.mark.parametrize('culprit', [None, 1], ids=['any sample', 'one sample'])
def test_a_flaw_that_all_samples_have_explains_no_error(train, at, culprit):
    def with_a_bug(runner):
        forward = runner.model.forward

        def buggy(inputs, data_samples, mode):
            if runner.iter == at and any(culprit in (None, s.img_id % 4) for s in data_samples):
                raise IndexError('a bug')
            return forward(inputs, data_samples, mode)

        runner.model.forward = buggy

    with pytest.raises(IndexError, match='a bug'):
        counted(train, [HOOK, Call(before_train=with_a_bug)], [moved(40)], batch=4)


def test_a_model_that_takes_other_labels_trains_as_without_the_hook_and_is_soon_trusted(train):
    model = dict(num_classes=2, reads='nothing')
    passes = faults.Inject('head', range(14), lambda output: None)
    run = counted(train, [HOOK, passes], model=model, iters=14, transforms=[labelled(2)])
    reference = counted(train, [], model=model, iters=14, transforms=[labelled(2)])
    assert_same(run.weights, reference.weights)
    assert not run.events('data') and passes.fired == 14 + 10


@pytest.mark.parametrize('side', [16, 8])
def test_looking_at_sound_masks_adds_no_pass_and_no_wait_for_the_device(train, side):
    stock, guarded = syncs.EachIteration(), syncs.EachIteration()
    counted(train, [stock], [masked(2, side=side)], iters=5)
    counted(train, [HOOK, guarded], [masked(2, side=side)], iters=5)
    assert guarded.counts[3:] == [count + 2 for count in stock.counts[3:]]


def test_an_unrelated_error_in_a_batch_with_a_bad_sample_reaches_the_user(train):
    def bug(_):
        raise IndexError('a bug')

    with pytest.raises(IndexError, match='a bug'):
        counted(train, [HOOK, faults.Inject('head', {1}, bug)], [moved(40, 3)])


def test_bad_labels_and_nan_count_towards_one_limit(train):
    hooks = [dict(HOOK, max_consecutive=3), faults.Inject('head', {2}, faults.to_nan)]
    with pytest.raises(TrainingStopped, match=r'3 batches in a row.*label 3.*num_classes'):
        counted(train, hooks, [labelled(3, 2, 3, 6, 7)])


@pytest.mark.parametrize(
    'model', [pytest.param('retinanet', marks=pytest.mark.quick), 'yolov7', 'oriented_rcnn']
)
def test_detectors_go_on_without_a_sample_whose_label_is_too_high(train, model):
    run = train(model, [HOOK], iters=1, size=64, dataset=dict(transforms=[labelled(9, 1)]))
    # mmcv's focal loss takes any label on a GPU, so there the sample trains as in the stock run.
    is_taken = model == 'retinanet' and devices.name() != 'cpu'
    assert len(run.events('data', 'leave_out')) == (not is_taken)
    assert f'{file_name(1)} has the label 9' in run.log
    assert run.runner.message_hub.get_scalar('train/loss').current() > 0


def test_a_last_batch_of_one_trains_with_running_statistics(train):
    settings = dict(epochs=1, dataset=dict(length=5))
    model = dict(type='CountingCalls', pooled_norm=True)
    run = train(dict(model), [HOOK], **settings)
    frozen = Call(before_train_iter=lambda runner: runner.model.norm.train(runner.iter < 2))
    assert_same(run.weights, train(dict(model), [frozen], **settings).weights)
    (event,) = run.events('data', 'retry')
    assert event['iter'] == 3 and 'drop_last' in event['message']


def test_a_batch_size_of_one_is_the_users_own_error(train):
    with pytest.raises(ValueError, match='more than 1 value'):
        counted(train, [HOOK], model=dict(pooled_norm=True), batch=1)


def emptied(sample):
    sample.gt_instances = sample.gt_instances[:0]


@pytest.mark.parametrize(
    ('ids', 'iters', 'warned_at'), [((), 52, [50]), ((), 3, [3]), (range(4), 3, [])]
)
def test_a_run_with_no_target_says_so(train, ids, iters, warned_at):
    transforms = [changed(emptied, *ids), masked(0)]
    run = counted(train, [HOOK], transforms, dict(reads='masks'), iters=iters)
    assert [event['iter'] for event in run.events('data', 'warn')] == warned_at


def test_the_warning_names_the_likely_cause(train):
    def read_no_target(runner):
        runner.model.forward = lambda inputs, **_: dict(loss=runner.model.head.weight.sum())

    run = counted(train, [HOOK, Call(before_train=read_no_target)], [changed(emptied)], iters=1)
    assert "class names in the dataset's metainfo ('red', 'green', 'blue')" in run.log
