_base_ = 'rtmdet_faults.py'

# The same cap, counted in the same way, with nothing to catch its error.
custom_hooks = _base_.custom_hooks + [dict(type='MemoryCapHook', limit=_base_.memory_limit)]
