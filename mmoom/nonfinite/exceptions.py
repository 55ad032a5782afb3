"""Find out whether non-finite values are why an exception was raised.

Masks hold infinities and some targets hold NaN, so such values only make an error a suspect. The
proof is that the step runs through once they are replaced.
"""

from __future__ import annotations

import re
from contextlib import contextmanager
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor

from mmoom.utils.autograd import locals_of
from mmoom.utils.tensors import floats_in, is_strided, write_into
from mmoom.utils.torch_private import OperatorMode, is_view, written_arguments
from mmoom.utils.trees import map_tensors, tensors_in

# What checks on values raise. A KeyError or a TypeError is a bug, whatever the batch holds.
_VALUE_ERRORS = (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError)
_FATAL_DEVICE_ERROR = re.compile(r'CUDA error|HIP error|device-side assert|illegal memory')
# Their results hold no values yet.
_UNFILLED = re.compile(r'empty|resize|c10d')
_FOR_INFINITY = 1e4  # it fits in float16, and a softmax still takes it for a mask


def is_suspect(error: Exception) -> bool:
    """Is it a failed check on values, in code whose variables held non-finite ones?"""
    if not isinstance(error, _VALUE_ERRORS) or _FATAL_DEVICE_ERROR.search(str(error)):
        return False
    return any(map(_is_non_finite, locals_of(error)))


def _is_non_finite(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.floating)):
        return value.dtype.kind == 'f' and not np.isfinite(value).all()
    if isinstance(value, float):
        return value != value
    return any(not values.isfinite().all() for values in floats_in(value))


class FiniteStandIns(OperatorMode):
    """Operators get and give ordinary numbers in place of non-finite ones. It is slow."""

    has_replaced = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self:
            yield

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if is_view(operator) or _UNFILLED.search(str(operator)):
            return operator(*args, **kwargs)
        written = set(map(id, tensors_in(written_arguments(operator, args, kwargs))))
        args, kwargs = map_tensors(
            lambda tensor: tensor if id(tensor) in written else self._finite(tensor), (args, kwargs)
        )
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            if (finite := self._finite(tensor)) is not tensor:
                write_into(tensor, finite)
        return result

    def _finite(self, tensor: Tensor) -> Tensor:
        is_readable = (
            is_strided(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
        )
        if not is_readable or tensor.isfinite().all():
            return tensor
        self.has_replaced = True
        # Rising values between 0 and 1 pass for probabilities, scales and the corners of a box.
        ramp = (
            torch.linspace(0.25, 0.75, tensor.numel(), device='cpu').to(tensor).view(tensor.shape)
        )
        bounded = tensor.nan_to_num(0, _FOR_INFINITY, -_FOR_INFINITY)
        return torch.where(tensor.isnan(), ramp, bounded)
