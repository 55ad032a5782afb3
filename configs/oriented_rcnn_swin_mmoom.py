# mmrotate's Oriented R-CNN Swin on DOTA, with the hooks. Run it with `--toolbox mmrotate`.
_base_ = 'mmrotate::oriented_rcnn/oriented-rcnn-le90_swin-tiny_fpn_1x_dota.py'

custom_hooks = _base_.get('custom_hooks', []) + [dict(type='mmoom.GuardHook')]
