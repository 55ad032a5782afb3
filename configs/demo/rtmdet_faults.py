# A narrow RTMDet that meets four faults. tools/demo.py runs the configs that extend this one.
_base_ = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'

# ruff: noqa: E402 (mmengine may take a file that starts with an import for a new-style config)
import json
import os
import pathlib

custom_imports = dict(imports=['demokit.faults'])
# The VOC folder, its classes and the lists of images to use.
data = json.loads(pathlib.Path(os.environ['DEMO_DATA']).read_text())

batch_norm = dict(type='BN')
model = dict(
    backbone=dict(widen_factor=0.125, norm_cfg=batch_norm, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128], out_channels=32, norm_cfg=batch_norm),
    bbox_head=dict(
        num_classes=len(data['classes']),
        in_channels=32,
        feat_channels=32,
        norm_cfg=batch_norm,
        exp_on_reg=True,  # As in RTMDet-l. Without it, boxes take too many steps to grow from zero.
    ),
    test_cfg=dict(nms_pre=200, max_per_img=50),
)

scale = int(os.environ.get('DEMO_SCALE', '1'))
small, large = (96 * scale,) * 2, (128 * scale,) * 2
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
finish = [
    dict(type='RandomFlip', prob=0.5),
    dict(type='SpoilImage', index=0),  # Fault 1: one image has a NaN pixel.
    dict(type='PackDetInputs'),
]
train_pipeline = load + [dict(type='Resize', scale=small)] + finish
train_pipeline_stage2 = load + [dict(type='Resize', scale=large)] + finish
# Boxes are loaded after the resize, since predictions are scored at the image's own size.
test_pipeline = [load[0], dict(type='Resize', scale=large), load[1], dict(type='PackDetInputs')]

dataset = dict(
    type='XMLDataset',
    metainfo=dict(classes=data['classes']),
    data_prefix=dict(sub_data_root=data['folder']),
)
train_dataloader = dict(
    _delete_=True,
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(dataset, ann_file=data['train'], pipeline=train_pipeline),
)
val_dataloader = dict(
    _delete_=True,
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(dataset, ann_file=data['val'], pipeline=test_pipeline, test_mode=True),
)
val_evaluator = dict(_delete_=True, type='VOCMetric', eval_mode='area')
test_cfg = test_dataloader = test_evaluator = None

max_epochs = int(os.environ['DEMO_EPOCHS'])
train_cfg = dict(max_epochs=max_epochs, val_interval=max_epochs - 1, dynamic_intervals=None)
# Adam's usual averages are longer than this run, so the score would depend on the CPU's rounding.
optim_wrapper = dict(optimizer=dict(lr=0.01, betas=(0.8, 0.99)))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=10),
    dict(type='CosineAnnealingLR', begin=max_epochs - 1, convert_to_iter_based=True),
]
randomness = dict(seed=0)
default_hooks = dict(logger=dict(interval=16), checkpoint=dict(interval=max_epochs))
log_processor = dict(window_size=16)

# Fault 2: the last epoch's larger images need more than this. The first epochs fit.
memory_limit = os.environ.get('DEMO_MEMORY_LIMIT', '32MiB')
# RTMDet's own two hooks, set for a run this short.
custom_hooks = [
    dict(_base_.custom_hooks[0], momentum=0.1, gamma=10),
    dict(
        _base_.custom_hooks[1], switch_epoch=max_epochs - 1, switch_pipeline=train_pipeline_stage2
    ),
    dict(type='KeepBatchesHook'),  # Fault 3: a leak.
    dict(type='BrightImageHook', iteration=50),  # Fault 4: a 16-bit image among 8-bit ones.
]
