"""Let BatchNorm take a part of a batch that is a single sample."""

from __future__ import annotations

from typing import Any, Callable, ContextManager

from torch import nn

from mmoom.utils.models import eager_modules
from mmoom.utils.patching import patched, wrapped_forwards
from mmoom.utils.torch_private import BatchNorm
from mmoom.utils.trees import tensors_in


def lone_values_allowed(model: nn.Module) -> ContextManager[None]:
    """BatchNorm raises on one sample with a 1x1 map. Use its running statistics there."""

    def call(_: str, norm: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        values = tensors_in((args, kwargs))[0]
        if not norm.training or values.numel() != values.shape[1]:
            return forward(*args, **kwargs)
        with patched(norm, 'training', False):
            return forward(*args, **kwargs)

    # SyncBatchNorm has the other ranks' samples too, and they wait for this one.
    local = {
        name: module
        for name, module in eager_modules(model).items()
        if isinstance(module, BatchNorm) and not isinstance(module, nn.SyncBatchNorm)
    }
    return wrapped_forwards(local, call)
