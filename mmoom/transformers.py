"""`Trainer(..., callbacks=[GuardCallback()])`, for Hugging Face's Transformers."""

from mmoom.integrations.transformers.callback import GuardCallback

__all__ = ['GuardCallback']
