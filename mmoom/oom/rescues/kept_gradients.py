"""A step may call `zero_grad` before its backward. In a split, only the first part may do so."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterator, Sequence

from torch import Tensor, nn

from mmoom.distributed.private import after_backward
from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Loss
from mmoom.utils.patching import entered, patched, wrapped_method


class KeptGradients(Monitor):
    """From the first part's backward until the update, `zero_grad` does nothing.

    Gradients that the step sets to None itself are given back before the next backward.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._keeps = optimizer, False
        self._gradients: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        self._keeps, zero_grad = False, nn.Module.zero_grad

        def of_a_module(*args: Any, **kwargs: Any) -> None:
            self._unless_kept(zero_grad, *args, **kwargs)

        patches = [patched(nn.Module, 'zero_grad', of_a_module)]
        if hasattr(self._optimizer, 'zero_grad'):
            patches.append(wrapped_method(self._optimizer, 'zero_grad', self._unless_kept))
        try:
            with entered(patches):
                yield
        finally:
            self._gradients = []

    def after_forward(self, losses: Sequence[Loss]) -> None:
        self._keeps = True
        for parameter, gradient in self._gradients:
            if parameter.grad is None:
                parameter.grad = gradient
        self._gradients = []
        if losses[-1].total.requires_grad:
            losses[-1].total.register_hook(lambda _: after_backward(self._note_gradients))

    def around_update(self) -> ContextManager[None]:
        self._keeps, self._gradients = False, []
        return nullcontext()

    def _note_gradients(self) -> None:
        parameters = (one for group in self._optimizer.param_groups for one in group['params'])
        self._gradients = [(one, one.grad) for one in parameters if one.grad is not None]

    def _unless_kept(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._keeps:
            zero_grad(*args, **kwargs)
