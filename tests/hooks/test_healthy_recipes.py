"""A threshold alone changes nothing: unusual runs end as they do without the hooks."""

import importlib

import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData, PixelData

from mmoom.integrations.mmengine.runner import journal_of
from tests.support.recipes import HEALTHY, Network, Recipe, rare_task
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, assert_same

HOOKS = [*ALL_HOOKS, DIVERGENCE]


def assert_untouched(run, stock):
    assert_same(run.weights, stock.weights)
    assert_same(run.optimizer_state, stock.optimizer_state)
    advice = journal_of(run.runner).advice
    assert not advice.next_steps() and 'mmoom changed no update' in advice.on_weights()
    assert not [event for kind in ('divergence', 'data', 'rollback') for event in run.events(kind)]
    assert 'could not' not in run.log


@pytest.mark.parametrize('name', HEALTHY)
@pytest.mark.slow
def test_a_healthy_recipe_ends_with_the_stock_weights(tmp_path, name):
    recipe = HEALTHY[name]
    assert_untouched(recipe.train(tmp_path / 'hooks', HOOKS), recipe.train(tmp_path / 'stock'))


def test_a_model_that_reads_an_iterator_gets_no_trial(tmp_path):
    class Noisy(Network):
        def __init__(self):
            super().__init__()
            self.noise = iter(range(999))

        def forward(self, inputs, **others):
            return super().forward(inputs + 1e-3 * next(self.noise), **others)

    recipe = Recipe(rare_task, model=Noisy)
    assert_untouched(recipe.train(tmp_path / 'hooks', HOOKS), recipe.train(tmp_path / 'stock'))


def test_without_divergence_hook_a_hard_batch_is_blamed_for_nothing(tmp_path):
    recipe = HEALTHY['a new class in 1 batch of 20']
    run = recipe.train(tmp_path / 'hooks', ALL_HOOKS)
    assert 'trained on a spike' in run.log
    assert_untouched(run, recipe.train(tmp_path / 'stock'))


@pytest.mark.skipif(
    not hasattr(torch.optim.Optimizer, 'register_step_post_hook'), reason='it needs torch 2'
)
def test_a_trial_update_is_seen_by_no_step_hook_and_logs_no_norm(tmp_path):
    steps, recipe = [], HEALTHY['the same with clipping and dropout']

    def count(runner):
        runner.optim_wrapper.optimizer.register_step_post_hook(lambda *_: steps.append(runner.iter))

    run = recipe.train(tmp_path, [Call(before_train=count), *HOOKS])
    assert 'showed no harm' in run.log and steps == list(range(recipe.iters))
    assert len(run.runner.message_hub.get_scalar('train/grad_norm').data[0]) == recipe.iters


_RESNET = dict(type='ResNet', depth=18, base_channels=8, stem_channels=8)
_PIXELS = dict(mean=[128.0] * 3, std=[64.0] * 3)


def segmentation(structures):
    def pack(packed):
        sample = structures.SegDataSample(metainfo=packed['data_samples'].metainfo)
        sample.gt_sem_seg = PixelData(data=packed['inputs'].argmax(0, keepdim=True))
        return dict(packed, data_samples=sample)

    return pack, dict(
        type='EncoderDecoder',
        data_preprocessor=dict(type='SegDataPreProcessor', size=(64, 64), **_PIXELS),
        backbone=_RESNET,
        decode_head=dict(type='FCNHead', in_channels=64, channels=8, num_classes=3),
    )


def classification(structures):
    def pack(packed):
        sample = structures.DataSample(metainfo=packed['data_samples'].metainfo)
        sample.set_gt_label(packed['data_samples'].gt_instances.labels[:1])
        return dict(packed, data_samples=sample)

    return pack, dict(
        type='ImageClassifier',
        data_preprocessor=dict(_PIXELS),
        backbone=_RESNET,
        neck=dict(type='GlobalAveragePooling'),
        head=dict(type='LinearClsHead', num_classes=3, in_channels=64),
    )


def top_down_pose(structures):
    """The input is a crop, and the box stays in the pixels of the whole image."""

    def pack(packed):
        sample = structures.PoseDataSample(metainfo=packed['data_samples'].metainfo)
        sample.gt_instances = InstanceData(bboxes=np.array([[300, 200, 500, 400]], 'float32'))
        sample.gt_instance_labels = InstanceData(keypoint_weights=torch.ones(1, 3))
        sample.gt_fields = PixelData(heatmaps=(packed['inputs'][:, ::4, ::4] > 200).float())
        return dict(packed, data_samples=sample)

    return pack, dict(
        type='TopdownPoseEstimator',
        data_preprocessor=dict(type='PoseDataPreprocessor', **_PIXELS),
        backbone=_RESNET,
        head=dict(type='HeatmapHead', in_channels=64, out_channels=3, deconv_out_channels=[8] * 3),
    )


@pytest.mark.parametrize('toolbox', ['mmdet', 'mmseg', 'mmpretrain', 'mmpose'])
def test_a_healthy_run_of_each_toolbox_leaves_nothing_to_do(train, toolbox):
    model, settings = 'rtmdet', dict(iters=14, size=64)
    if toolbox != 'mmdet':
        structures = pytest.importorskip(f'{toolbox}.structures')
        importlib.import_module(f'{toolbox}.utils').register_all_modules(False)
        task = dict(mmseg=segmentation, mmpretrain=classification, mmpose=top_down_pose)[toolbox]
        pack, model = task(structures)
        settings.update(dataset=dict(transforms=[pack]), default_scope=toolbox)
    assert_untouched(train(model, HOOKS, **settings), train(model, **settings))
