_base_ = 'rtmdet_faults.py'

# What the run with the hooks should equal: no cap, and the spoiled batches never reach the model.
custom_hooks = _base_.custom_hooks + [dict(type='OmitSpoiledBatchesHook')]
