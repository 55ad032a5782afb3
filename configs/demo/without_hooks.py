_base_ = 'rtmdet_faults.py'

# The same cap, counted by the same meter, with nothing to catch its error.
custom_hooks = _base_.custom_hooks + [dict(type='MemoryCapHook', limit=_base_.memory_limit)]
