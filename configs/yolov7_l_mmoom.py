# mmyolo's YOLOv7-l on COCO, with the hooks. Run it with `--toolbox mmyolo`.
_base_ = 'mmyolo::yolov7/yolov7_l_syncbn_fast_8x16b-300e_coco.py'

custom_hooks = _base_.get('custom_hooks', []) + [dict(type='mmoom.GuardHook')]
