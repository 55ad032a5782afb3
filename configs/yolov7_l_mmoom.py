# mmyolo's YOLOv7-l on COCO, with the four hooks. Run it with `--toolbox mmyolo`.
_base_ = 'mmyolo::yolov7/yolov7_l_syncbn_fast_8x16b-300e_coco.py'

custom_hooks = _base_.get('custom_hooks', []) + [
    dict(type='mmoom.NaNSkipHook'),
    dict(type='mmoom.DivergenceHook'),
    dict(type='mmoom.AutoBatchHook'),
    dict(type='mmoom.MemoryLeakHook'),
]
