_base_ = 'rtmdet_faults.py'

custom_hooks = _base_.custom_hooks + [
    dict(type='mmoom.GuardHook', memory_limit=_base_.memory_limit),
    # Fault 5: the job is killed in the middle of an epoch. It would end the other runs early.
    dict(type='TimeLimitHook', iteration=94),
]
