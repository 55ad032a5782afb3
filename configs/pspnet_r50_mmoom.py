# mmseg's PSPNet on ADE20K, with the hooks. Run it with `--toolbox mmseg`.
_base_ = 'mmseg::pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py'

custom_hooks = _base_.get('custom_hooks', []) + [dict(type='mmoom.GuardHook')]
