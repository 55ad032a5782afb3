# mmpretrain's ResNet-50 on ImageNet, with the hooks. Run it with `--toolbox mmpretrain`.
_base_ = 'mmpretrain::resnet/resnet50_8xb32_in1k.py'

custom_hooks = _base_.get('custom_hooks', []) + [dict(type='mmoom.GuardHook')]
