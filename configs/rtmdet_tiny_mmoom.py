# mmdet's RTMDet-tiny on COCO, with the hooks. Point `_base_` at your own config.
_base_ = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'

# A plain list would replace the base's, and lose its EMAHook and PipelineSwitchHook.
custom_hooks = _base_.get('custom_hooks', []) + [dict(type='mmoom.GuardHook')]
