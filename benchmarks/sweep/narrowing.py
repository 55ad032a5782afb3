"""Make any model config small, by the names of its keys."""

from __future__ import annotations

import re
from typing import Any

_DIVISOR = 4
_WIDTHS = re.compile(r'channels?$|embed_dims|num_feats|num_groups')
_MOST = dict(num=32, nms_pre=100, max_per_img=50, num_queries=30, stacked_convs=2, num_convs=2)


def smaller(config: Any, narrow: bool, has_widen_factor: bool = False) -> Any:
    """`narrow` divides widths. mmyolo's `widen_factor` does that for the widths beside it."""
    if isinstance(config, (list, tuple)):
        return type(config)(smaller(item, narrow, has_widen_factor) for item in config)
    if not isinstance(config, dict):
        return config
    kind = str(config.get('type'))
    if kind == 'Pretrained':
        return None
    result = {key: smaller(value, narrow, has_widen_factor) for key, value in config.items()}
    result.pop('pretrained', None)
    if kind == 'SyncBN':
        result['type'] = 'BN'
    for key, value in result.items():
        if key in _MOST and isinstance(value, int):
            result[key] = min(value, _MOST[key])
        elif key == 'num_layers' and 'layer_cfg' in result:
            result[key] = 2
        elif key == 'num_points' and isinstance(value, int):
            result[key] = min(value, 196)
        elif key == 'use_syncbn':
            result[key] = False
        elif narrow and key == 'widen_factor':
            result[key] = 0.125 if has_widen_factor else value / _DIVISOR
        elif narrow and not has_widen_factor and _WIDTHS.search(key):
            result[key] = _divided(value)
    if narrow and 'ResNet' in kind:
        result.update(base_channels=64 // _DIVISOR, stem_channels=64 // _DIVISOR)
    if narrow and re.search('(DETR|DINO)Head', kind):  # configs leave out the default width
        result.setdefault('embed_dims', 256 // _DIVISOR)
    if 'random_size_range' in result:
        result['random_size_range'] = (64, 96)
    return result


def _divided(width: Any) -> Any:
    if isinstance(width, (list, tuple)):
        return type(width)(map(_divided, width))
    return width // _DIVISOR if isinstance(width, int) and width >= 16 else width
