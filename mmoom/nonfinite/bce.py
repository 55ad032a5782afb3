"""Keep NaN away from binary cross-entropy.

On CUDA its range check is a device-side assert, after which the process can't use the GPU.
"""

from __future__ import annotations

from typing import Any, Callable, ContextManager

import torch
from torch import Tensor

from mmoom.utils.torch_private import wrapped_bce


class BCEShield:
    """Replaces non-finite arguments, and notes that on the device, so that nothing waits.

    Each of `witnesses` is a scalar that is non-finite if its call had such an argument.
    """

    def __init__(self) -> None:
        self.witnesses: list[Tensor] = []

    def raised(self) -> ContextManager[None]:
        return wrapped_bce(self._call)

    def _call(
        self, kernel: Callable[..., Tensor], input: Tensor, target: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        if type(input) is not Tensor or not target.is_floating_point():  # as when compiling
            return kernel(input, target, *args, **kw)
        self.witnesses.append((input.detach() + target.detach()).sum(dtype=torch.float32))
        return kernel(input.nan_to_num(0.5, 1, 0), target.nan_to_num(0.5, 1, 0), *args, **kw)
