"""mmpretrain's batches: stacked images, and Mixup inside the preprocessor."""

import pytest
import torch

from tests.support import faults
from tests.support.runs import Call, assert_same

mmpretrain = pytest.importorskip('mmpretrain')

MODEL = dict(
    type='ImageClassifier',
    data_preprocessor=dict(num_classes=3, mean=[128.0] * 3, std=[64.0] * 3),
    backbone=dict(type='ResNet', depth=18, stem_channels=8, base_channels=8, norm_eval=True),
    neck=dict(type='GlobalAveragePooling'),
    head=dict(
        type='LinearClsHead',
        num_classes=3,
        in_channels=64,
        loss=dict(type='CrossEntropyLoss', use_soft=True),
    ),
    train_cfg=dict(augments=dict(type='Mixup', alpha=8.0)),
)


def as_classification(packed):
    sample = mmpretrain.structures.DataSample(metainfo=packed['data_samples'].metainfo)
    sample.set_gt_label(packed['data_samples'].gt_instances.labels[:1])
    return dict(packed, data_samples=sample)


def refuse_more_than_three(_, args):
    if torch.is_grad_enabled() and len(args[0]) > 3:
        faults.fail_allocation()


def test_a_split_batch_keeps_the_mixup_of_the_whole_batch(train):
    mmpretrain.utils.register_all_modules(False)
    settings = dict(batch=5, iters=3, size=32, default_scope='mmpretrain')
    settings.update(dataset=dict(transforms=[as_classification]))
    settings.update(optim=dict(optimizer=dict(type='SGD', lr=0.05)))
    cramped = Call(
        before_train=lambda r: r.model.backbone.register_forward_pre_hook(refuse_more_than_three)
    )
    run = train(dict(MODEL), [dict(type='AutoBatchHook'), cramped], **settings)
    assert run.runner.message_hub.get_scalar('train/split_batches').current() == 3
    assert_same(run.weights, train(dict(MODEL), **settings).weights, atol=1e-6)
