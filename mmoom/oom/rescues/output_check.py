"""Did a block give the same output when it was run again?

A GPU may round differently the second time: cuDNN chooses its algorithms for each thread, and
backward has a thread of its own. So a difference counts only if it is more than rounding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from mmoom.utils.models import autocast_dtype
from mmoom.utils.trees import tensors_in

_SAMPLED_VALUES = 256
_CPU_ROUNDING = 1e-6
# What TF32 and float16 keep. A convolution may use TF32 even though its tensors are float32.
_GPU_ROUNDING = 2**-10
# Errors add up through a block's layers, and only in the norm do they cancel.
_MARGIN_FOR_VALUES = 10


class OutputSummary:
    """The norm covers every value. A sample sees what keeps the norm, such as another mask."""

    @torch.no_grad()
    def __init__(self, output: Any, device: torch.device) -> None:
        floats = [one for one in tensors_in(output) if one.is_floating_point() and one.numel()]
        self._norm = torch.zeros((), device=device)
        samples = [self._norm.new_zeros(1)]
        for tensor in floats:
            wide = torch.promote_types(tensor.dtype, torch.float32)
            self._norm += vector_norm(tensor, dtype=wide).to(self._norm)
            samples.append(_sample(tensor).to(self._norm))
        self._values = torch.cat(samples)
        self._rounding = _CPU_ROUNDING
        if device.type != 'cpu':
            dtypes = [autocast_dtype(device) or torch.float32, *(one.dtype for one in floats)]
            self._rounding = max(_GPU_ROUNDING, *(torch.finfo(dtype).eps for dtype in dtypes))

    def differs_from(self, other: OutputSummary) -> Tensor:
        """The answer stays on the device, so that nothing waits for it."""
        norms_differ = (self._norm - other._norm).abs() > self._rounding * self._norm
        allowed = _MARGIN_FOR_VALUES * self._rounding * vector_norm(self._values)
        return norms_differ | (vector_norm(self._values - other._values) > allowed)


def _sample(tensor: Tensor) -> Tensor:
    # An odd step, so that it doesn't always land on one corner of a feature map.
    step = tensor.numel() // _SAMPLED_VALUES | 1
    return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device))
