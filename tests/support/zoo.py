"""The toolboxes' own model configs, narrowed so that a step takes a fraction of a second."""

import copy
import functools
import importlib.util
from pathlib import Path

import pytest
from mmengine import Config

CLASSES = 3

_RESNET = {
    'backbone.depth': 18,
    'backbone.base_channels': 16,
    'backbone.stem_channels': 16,
    'backbone.init_cfg': None,
}
_FPN = {'neck.in_channels': [16, 32, 64, 128], 'neck.out_channels': 32}
_TWO_STAGE = {
    'rpn_head.in_channels': 32,
    'rpn_head.feat_channels': 32,
    'roi_head.bbox_roi_extractor.out_channels': 32,
    'roi_head.bbox_head.in_channels': 32,
    'roi_head.bbox_head.fc_out_channels': 32,
    'roi_head.bbox_head.num_classes': CLASSES,
    'train_cfg.rpn_proposal.nms_pre': 100,
    'train_cfg.rpn_proposal.max_per_img': 50,
    'train_cfg.rcnn.sampler.num': 32,
    'test_cfg.rpn.nms_pre': 100,
    'test_cfg.rpn.max_per_img': 50,
}
_CSP = {
    'backbone.deepen_factor': 0.167,
    'backbone.widen_factor': 0.125,
    'neck.in_channels': [32, 64, 128],
    'neck.out_channels': 32,
    'neck.num_csp_blocks': 1,
    'bbox_head.in_channels': 32,
    'bbox_head.feat_channels': 32,
    'bbox_head.num_classes': CLASSES,
}
_BN = dict(type='BN')
_DETR_LAYERS = {
    f'{half}.{key}': value
    for half in ('encoder', 'decoder')
    for key, value in {
        'num_layers': 2,
        'layer_cfg.self_attn_cfg.embed_dims': 32,
        'layer_cfg.ffn_cfg.embed_dims': 32,
        'layer_cfg.ffn_cfg.feedforward_channels': 64,
    }.items()
}

# name: (toolbox, its config, changes to `model`)
MODELS = {
    'retinanet': (
        'mmdet',
        '_base_/models/retinanet_r50_fpn.py',
        {
            **_RESNET,
            **_FPN,
            'bbox_head.in_channels': 32,
            'bbox_head.feat_channels': 32,
            'bbox_head.num_classes': CLASSES,
        },
    ),
    'faster_rcnn': (
        'mmdet',
        '_base_/models/faster-rcnn_r50_fpn.py',
        {**_RESNET, **_FPN, **_TWO_STAGE},
    ),
    'rtmdet': (
        'mmdet',
        'rtmdet/rtmdet_l_8xb32-300e_coco.py',
        {
            **_CSP,
            'backbone.norm_cfg': _BN,
            'neck.norm_cfg': _BN,
            'bbox_head.norm_cfg': _BN,
            'test_cfg.nms_pre': 100,
        },
    ),
    'yolox': (
        'mmdet',
        'yolox/yolox_s_8xb8-300e_coco.py',
        {
            **_CSP,
            'data_preprocessor.batch_augments': [
                dict(type='BatchSyncRandomResize', random_size_range=(64, 160), interval=2)
            ],
        },
    ),
    'detr': (
        'mmdet',
        'detr/detr_r50_8xb2-150e_coco.py',
        {
            **_RESNET,
            **_DETR_LAYERS,
            'num_queries': 20,
            'neck.in_channels': [128],
            'neck.out_channels': 32,
            'decoder.layer_cfg.cross_attn_cfg.embed_dims': 32,
            'positional_encoding.num_feats': 16,
            'bbox_head.embed_dims': 32,
            'bbox_head.num_classes': CLASSES,
            'test_cfg.max_per_img': 20,
        },
    ),
    'yolov7': (
        'mmyolo',
        'yolov7/yolov7_l_syncbn_fast_8x16b-300e_coco.py',
        {
            'backbone.widen_factor': 0.125,
            'neck.widen_factor': 0.125,
            'bbox_head.head_module.widen_factor': 0.125,
            'bbox_head.head_module.num_classes': CLASSES,
        },
    ),
    'oriented_rcnn': (
        'mmrotate',
        'oriented_rcnn/oriented-rcnn-le90_swin-tiny_fpn_1x_dota.py',
        {
            **_FPN,
            **_TWO_STAGE,
            'backbone.embed_dims': 16,
            'backbone.depths': [2, 2, 2, 2],
            'backbone.num_heads': [1, 2, 4, 8],
            'backbone.init_cfg': None,
            'backbone.convert_weights': False,
        },
    ),
}
# For `parametrize`. The default command runs one of them.
EACH_MODEL = [
    pytest.param(name, marks=[pytest.mark.quick] if name == 'rtmdet' else []) for name in MODELS
]


# For benchmarks: the shipped width.
FULL_WIDTH = {
    'rtmdet_tiny': (
        'mmdet',
        'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
        {'backbone.init_cfg': None},
    ),
    'faster_rcnn_r50': ('mmdet', MODELS['faster_rcnn'][1], {'backbone.init_cfg': None}),
    'retinanet_r50': ('mmdet', MODELS['retinanet'][1], {'backbone.init_cfg': None}),
    'detr_r50': ('mmdet', MODELS['detr'][1], {'backbone.init_cfg': None}),
    'yolov7_l': ('mmyolo', MODELS['yolov7'][1], {}),
    'oriented_rcnn_swin_t': (
        'mmrotate',
        MODELS['oriented_rcnn'][1],
        {'backbone.init_cfg': None, 'backbone.convert_weights': False},
    ),
}


def shipped_config(toolbox, name):
    """The path of a config that a toolbox ships. Skips the test if the toolbox is missing."""
    spec = importlib.util.find_spec(toolbox)
    if spec is None:
        pytest.skip(f'{toolbox} is not in this stack')
    return Path(spec.origin).parent / '.mim' / 'configs' / name


@functools.lru_cache(maxsize=None)
def _shipped_model(name):
    toolbox, config, _ = {**MODELS, **FULL_WIDTH}[name]
    return Config.fromfile(shipped_config(toolbox, config)).model


def rtmdets_optimizer():
    """Its `paramwise_cfg` makes a group of each parameter."""
    return Config.fromfile(shipped_config(*FULL_WIDTH['rtmdet_tiny'][:2])).optim_wrapper


def narrowed(name, changes=None):
    """Return (toolbox, model config). `changes` has dotted keys, like --cfg-options."""
    toolbox, _, narrowing = {**MODELS, **FULL_WIDTH}[name]
    config = Config(copy.deepcopy(_shipped_model(name)))
    config.merge_from_dict(copy.deepcopy(narrowing))
    config.merge_from_dict(changes or {})
    return toolbox, config._cfg_dict
