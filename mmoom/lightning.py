"""`Trainer(callbacks=[GuardCallback()])`, for Lightning."""

from mmoom.integrations.lightning.callback import GuardCallback

__all__ = ['GuardCallback']
