"""Keep NaN away from binary cross-entropy.

On CUDA its range check is a device-side assert, after which the process can't use the GPU.
"""

from __future__ import annotations

from typing import Any, Callable, ContextManager

import torch
from torch import Tensor

from mmoom.utils.torch_patches import wrapped_bce


class BCEShield:
    """Replaces non-finite arguments with no host sync. `argument_sums` shows that it did."""

    def __init__(self) -> None:
        self.argument_sums: list[Tensor] = []

    def applied(self) -> ContextManager[None]:
        return wrapped_bce(self._call)

    def _call(
        self, kernel: Callable[..., Tensor], input: Tensor, target: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        if type(input) is not Tensor or not target.is_floating_point():  # as when compiling
            return kernel(input, target, *args, **kw)
        self.argument_sums.append((input.detach() + target.detach()).sum(dtype=torch.float32))
        return kernel(input.nan_to_num(0.5, 1, 0), target.nan_to_num(0.5, 1, 0), *args, **kw)
