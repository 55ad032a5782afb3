"""Rescues for when nothing exact fits."""

import pytest
import torch
from mmengine.registry import MODELS
from torch import nn

from mmoom import TrainingStopped
from mmoom.utils.torch_private import BatchNorm
from tests.support import card, faults, runs
from tests.support.data import file_name
from tests.support.faults import AtMost
from tests.support.runs import ALL_HOOKS, Call, assert_same
from tests.support.toy import Toy

HOOK = dict(type='AutoBatchHook')
FROZEN = dict(dropout=0.0, frozen_norm=True)


def freeze_norms(runner):
    for module in runner.model.modules():
        if isinstance(module, BatchNorm):
            module.eval()


def first_update(tmp_path, model, hooks, **settings):
    """Return the run, and the gradient that its one step applied."""
    gradients = []

    def watch(runner):
        def keep_instead_of_zeroing():
            gradients.extend(p.grad for p in runner.model.parameters() if p.grad is not None)

        runner.optim_wrapper.optimizer.zero_grad = keep_instead_of_zeroing

    hooks = [Call(before_train=watch, before_train_iter=freeze_norms), *hooks]
    work_dir = tmp_path / f'update{len(list(tmp_path.iterdir()))}'
    run = runs.train(model, hooks, work_dir=work_dir, iters=1, **settings)
    return run, torch.cat([gradient.flatten() for gradient in gradients]).double()


def compare(update, reference):
    return float(update.norm() / reference.norm()), float(
        update @ reference / update.norm() / reference.norm()
    )


@pytest.mark.parametrize('model', ['retinanet', 'yolov7'])
def test_a_fifth_of_the_memory_keeps_the_update_and_every_image(tmp_path, model):
    settings, free = dict(batch=16, size=256), faults.Cap()
    _, reference = first_update(tmp_path, model, [free], **settings)
    images = 16 * 3 * 256 * 256 * 4
    trained = []

    def note_images(runner):
        def on_images(module, args):
            if torch.is_grad_enabled():
                trained.extend(float(image.double().sum()) for image in args[0])

        runner.model.backbone.register_forward_pre_hook(on_images)

    hooks = [HOOK, Call(before_train=note_images), faults.Cap(0.2 * free.meter.peak + images)]
    run, update = first_update(tmp_path, model, hooks, **settings)
    ratio, cosine = compare(update, reference)
    assert 0.7 <= ratio <= 1.4 and cosine > 0.9
    assert len(set(trained[-16:])) == 16 and not run.events('oom', 'skip')


@pytest.mark.parametrize(
    ('model', 'least_cosine'),
    [
        pytest.param('retinanet', 0.999999, marks=pytest.mark.quick),
        ('yolov7', 0.9),
        ('rtmdet', 0.9),
    ],
)
def test_uneven_parts_of_real_detectors_keep_the_scale(tmp_path, model, least_cosine):
    settings = dict(batch=5, size=96, dataset=dict(crowds={0: 12}))
    stock, reference = first_update(tmp_path, model, [], **settings)
    run, update = first_update(tmp_path, model, [HOOK, AtMost(3)], **settings)
    ratio, cosine = compare(update, reference)
    assert run.events('oom', 'split')[0]['plan']['parts'] == 2
    assert ratio == pytest.approx(1, abs=0.1) and cosine > least_cosine
    losses = [r.runner.message_hub.get_scalar('train/loss').current() for r in (stock, run)]
    assert losses[1] == pytest.approx(losses[0], rel=0.1)


@MODELS.register_module(force=True)
class ClampedSum(Toy):
    """As an untrained YOLOv8: its normaliser is above 1 for four samples, and not for two."""

    def forward(self, inputs, data_samples, mode):
        total = super().forward(inputs, data_samples, mode)['loss_cls']
        return dict(loss_cls=len(inputs) * total / max(0.36 * len(inputs), 1))


@pytest.mark.parametrize('batch', [4, 16])
def test_a_sum_whose_normaliser_is_clamped_only_in_the_parts_keeps_its_scale(train, batch):
    model = dict(type='ClampedSum', reduction='sum', **FROZEN)
    run = train(model, [HOOK, AtMost(2)], batch=batch)
    assert_same(run.weights, train(model, batch=batch).weights, atol=1e-5)


@pytest.mark.parametrize('reduction', ['mean', 'sum'])
@pytest.mark.parametrize('most', [1, 2, 4])
def test_mean_and_summed_losses_keep_their_update_under_accumulation(train, reduction, most):
    optim = dict(accumulative_counts=2, clip_grad=dict(max_norm=5))
    settings = dict(batch=7, iters=5, changes=dict(FROZEN, reduction=reduction), optim=optim)
    run = train('toy', [*ALL_HOOKS, AtMost(most)], **settings)
    assert_same(run.weights, train('toy', **settings).weights, atol=1e-6)
    assert run.runner.message_hub.get_scalar('train/split_batches').current() == 5


def test_a_nan_in_one_part_skips_the_whole_batch(train):
    settings = dict(batch=4, changes=FROZEN)
    run = train('toy', [*ALL_HOOKS, AtMost(2)], dataset=dict(faults={4: 'nan'}), **settings)
    assert_same(run.weights, train('toy', [faults.Omit({1})], **settings).weights, atol=1e-6)


def test_what_splitting_changes_is_said_once(train):
    run = train('toy', [HOOK, AtMost(2)], batch=4, dataset=dict(sizes={8: 32}))
    assert run.log.count('BatchNorm sees smaller batches') == 1
    assert not run.events('oom', 'split')[0]['exact']


def test_exact_only_stops_rather_than_split(train):
    with pytest.raises(TrainingStopped, match='exact_only forbids'):
        train('toy', [dict(HOOK, exact_only=True), AtMost(2)], batch=4)


def test_batch_norm_on_a_pooled_single_sample_does_not_raise(train):
    @MODELS.register_module(force=True)
    class Pooled(Toy):
        def __init__(self):
            super().__init__()
            self.backbone.append(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(8)))

    run = train(dict(type='Pooled'), [*ALL_HOOKS, AtMost(1)], batch=3)
    assert run.events('oom', 'split')[0]['plan']['parts'] == 3
    assert run.runner.iter == 4 and not run.events('non_finite')


def test_a_sample_that_cannot_fit_alone_is_left_out_and_named(train):
    free = faults.Cap()
    train('toy', [free], batch=3, iters=1, changes=FROZEN)
    dataset = dict(sizes={2: 256}, crowds={2: 7})
    hooks = [HOOK, faults.Cap(free.meter.peak * 2)]
    run = train('toy', hooks, batch=3, iters=1, changes=FROZEN, dataset=dataset)
    assert f'trained without data/{file_name(2)} (256x256, 7 boxes)' in run.log
    assert_same(run.weights, train('toy', batch=2, iters=1, changes=FROZEN).weights)


@card.sized_for_the_cpu
def test_if_no_sample_fits_the_run_stops_and_says_what_holds_the_memory(train):
    with pytest.raises(TrainingStopped, match=r'(?s)not even one sample fits.*Weights take'):
        train('toy', [dict(HOOK, memory_limit='100KiB')], size=128)


def test_a_shortage_that_does_not_end_stops_the_run_and_saves_it(train, tmp_path):
    shortage = faults.Inject('head', range(2, 99), faults.fail_allocation)
    with pytest.raises(TrainingStopped, match='5 batches in a row'):
        train('toy', [HOOK, shortage], iters=99, work_dir=tmp_path / 'stopped')
    saved = torch.load(tmp_path / 'stopped' / 'mmoom_iter_6.pth', weights_only=False)
    assert_same(saved['state_dict'], train('toy', iters=2).weights)


def test_a_run_that_loses_a_sample_from_every_batch_stops(train, tmp_path):
    free = faults.Cap()
    train('toy', [free], batch=3, iters=1)
    dataset = dict(sizes=dict.fromkeys(range(2, 30, 3), 256))
    hooks = [HOOK, faults.Cap(free.meter.peak * 2)]
    with pytest.raises(TrainingStopped, match="5 batches in a row didn't fit whole"):
        train('toy', hooks, batch=3, iters=10, dataset=dataset, work_dir=tmp_path / 'stopped')
    saved = torch.load(tmp_path / 'stopped' / 'mmoom_iter_4.pth', weights_only=False)
    assert_same(saved['state_dict'], train('toy', hooks, batch=3, dataset=dataset).weights)


def test_mmseg_batches_are_split(tmp_path):
    pytest.importorskip('mmseg.models')
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    def to_segmentation(packed):
        sample = SegDataSample(metainfo=packed['data_samples'].metainfo)
        sample.gt_sem_seg = PixelData(data=packed['inputs'].argmax(0, keepdim=True))
        return dict(packed, data_samples=sample)

    model = dict(
        type='EncoderDecoder',
        data_preprocessor=dict(
            type='SegDataPreProcessor', mean=[128] * 3, std=[64] * 3, size=(32, 32)
        ),
        backbone=dict(type='ResNet', depth=18, base_channels=8, stem_channels=8),
        decode_head=dict(
            type='FCNHead', in_channels=64, channels=8, num_classes=3, dropout_ratio=0
        ),
    )
    settings = dict(
        batch=5, size=32, dataset=dict(transforms=[to_segmentation]), default_scope='mmseg'
    )
    _, reference = first_update(tmp_path, model, [], **settings)
    run, update = first_update(tmp_path, model, [HOOK, AtMost(2)], **settings)
    assert run.events('oom', 'split')[0]['plan']['parts'] == 3
    assert compare(update, reference) == pytest.approx((1, 1), abs=1e-4)


def test_a_loss_whose_normaliser_is_clamped_at_first_keeps_its_scale_later(train):
    def clamped_at_first(runner):
        def scale(module, args, loss):
            return loss * (len(args[0]) if runner.iter < 1 else 1)

        runner.model.criterion.register_forward_hook(scale)

    settings = dict(batch=4, iters=12, changes=FROZEN)
    gradients = {}
    for name, hooks in dict(whole=[], split=[HOOK, AtMost(2)]).items():
        optim = dict(clip_grad=dict(max_norm=1e9), optimizer=dict(type='SGD', lr=0.0))
        run = train('toy', [Call(before_train=clamped_at_first), *hooks], optim=optim, **settings)
        gradients[name] = run.runner.message_hub.get_scalar('train/grad_norm').data[0]
    assert gradients['split'][[0, -1]] == pytest.approx(gradients['whole'][[0, -1]], rel=1e-4)


@pytest.mark.parametrize('model', ['faster_rcnn', 'detr', 'yolox', 'oriented_rcnn'])
def test_detectors_with_samplers_and_matchers_are_not_taken_for_contrastive(train, model):
    run = train(model, [HOOK, AtMost(4)], batch=8, size=64, iters=1)
    assert run.events('oom', 'split')
