# ATSS on three stages of a pretrained ResNet-18, with live BatchNorm: small enough for one core.
_base_ = 'mmdet::_base_/default_runtime.py'

custom_imports = dict(imports=['benchmarks.bccd.plugins'])
# These two come from the environment.
folder = '{{$BCCD_FOLDER:}}'
weights = '{{$BCCD_BACKBONE:}}'

model = dict(
    type='ATSS',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type='ResNet',
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        norm_eval=False,
        init_cfg=dict(type='Pretrained', checkpoint=weights),
    ),
    neck=dict(type='FPN', in_channels=[128, 256], out_channels=64, num_outs=2),
    bbox_head=dict(
        type='ATSSHead',
        num_classes=3,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        anchor_generator=dict(type='AnchorGenerator', ratios=[1.0], scales=[4], strides=[8, 16]),
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type='FocalLoss', use_sigmoid=True),
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
    ),
    train_cfg=dict(assigner=dict(type='ATSSAssigner', topk=9), allowed_border=-1, pos_weight=-1),
    test_cfg=dict(
        nms_pre=300,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type='nms', iou_threshold=0.6),
        max_per_img=100,
    ),
)

load, boxes = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')
resize, pack = dict(type='Resize', scale=(256, 192)), dict(type='PackDetInputs')
flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
dataset = dict(
    type='XMLDataset',
    metainfo=dict(classes=('RBC', 'WBC', 'Platelets')),
    data_root=folder,
    data_prefix=dict(sub_data_root=''),
)
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        dataset, ann_file='ImageSets/Main/trainval.txt', pipeline=[load, boxes, resize, flip, pack]
    ),
)
val_dataloader = dict(
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        dataset,
        ann_file='ImageSets/Main/test.txt',
        test_mode=True,
        pipeline=[load, resize, boxes, pack],  # predictions are scored at the image's own size
    ),
)
val_evaluator = dict(type='VOCMetric', eval_mode='area')

max_iters = 100
train_cfg = dict(type='IterBasedTrainLoop', max_iters=max_iters, val_interval=20)
val_cfg = dict()
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='AdamW', lr=0.002))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=10),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=10),
]
default_hooks = dict(checkpoint=None, logger=dict(interval=10))
log_processor = dict(by_epoch=False, window_size=10)
