_base_ = 'rtmdet_faults.py'

custom_hooks = _base_.custom_hooks + [
    dict(type='mmoom.NaNSkipHook'),
    dict(type='mmoom.DivergenceHook'),
    dict(type='mmoom.AutoBatchHook', memory_limit=_base_.memory_limit),
    dict(type='mmoom.MemoryLeakHook'),
]
