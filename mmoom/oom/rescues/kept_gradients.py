"""A step may call `zero_grad` before its backward. In a split, only the first part may do so."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Sequence

from torch import nn

from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Loss
from mmoom.utils.patching import entered, patched, wrapped_method


class KeptGradients(Monitor):
    """From the first part's backward until the update, `zero_grad` does nothing."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._keeps = optimizer, False

    def around_passes(self) -> ContextManager[None]:
        self._keeps, zero_grad = False, nn.Module.zero_grad

        def of_a_module(*args: Any, **kwargs: Any) -> None:
            self._unless_kept(zero_grad, *args, **kwargs)

        patches = [patched(nn.Module, 'zero_grad', of_a_module)]
        if hasattr(self._optimizer, 'zero_grad'):
            patches.append(wrapped_method(self._optimizer, 'zero_grad', self._unless_kept))
        return entered(patches)

    def after_forward(self, losses: Sequence[Loss]) -> None:
        self._keeps = True

    def around_update(self) -> ContextManager[None]:
        self._keeps = False
        return nullcontext()

    def _unless_kept(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._keeps:
            zero_grad(*args, **kwargs)
