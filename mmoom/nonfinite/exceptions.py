"""Find out whether non-finite values are why an exception was raised.

Masks hold infinities and some targets hold NaN, so such values only make an error a suspect. The
proof is that the step runs through once they are replaced.
"""

from __future__ import annotations

import math
import re
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmoom.utils.autograd import locals_of
from mmoom.utils.tensors import floats_in, has_plain_floats, write_into
from mmoom.utils.torch_private import OperatorMode, is_view, written_arguments
from mmoom.utils.trees import leaves, map_tensors, tensors_in

# What checks on values raise. A KeyError or a TypeError is a bug, whatever the batch holds.
_VALUE_ERRORS = (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError)
_FATAL_DEVICE_ERROR = re.compile(r'CUDA error|HIP error|device-side assert|illegal memory')
# A NaN fails every comparison, so a complaint about a range may be about a NaN too.
_ABOUT_VALUES = re.compile(
    r'\bnans?\b|\binfs?\b|is_?nan|is_?inf|finite|infinity|infeasible|invalid numeric'
    r'|[<>]|between|out of (range|bounds)|positive|negative|constraint|converge',
    re.IGNORECASE,
)
# Their results hold no values yet.
_UNFILLED = re.compile(r'empty|resize|c10d|fsdp')
_FOR_INFINITY = 1e4  # it fits in float16, and a softmax still takes it for a mask


def is_suspect(error: Exception) -> bool:
    """Is it a failed check on values, in code whose variables held non-finite ones?"""
    if not isinstance(error, _VALUE_ERRORS) or _FATAL_DEVICE_ERROR.search(str(error)):
        return False
    # Code that filters NaN out gets other shapes without them, but a wrong shape is still a bug.
    line = traceback.extract_tb(error.__traceback__)[-1].line or ''
    if not _ABOUT_VALUES.search(f'{error} {line if line.startswith("assert") else ""}'):
        return False
    return any(map(_is_non_finite, locals_of(error)))


def _is_non_finite(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.floating)):
        return value.dtype.kind == 'f' and not np.isfinite(value).all()
    if isinstance(value, float):
        return value != value
    return any(not values.isfinite().all() for values in floats_in(value))


class FiniteStandIns(OperatorMode):
    """Operators get and give ordinary numbers in place of non-finite ones. It is slow.

    Minus infinity is a mask, and stays, unless an operator has made it from finite values.
    """

    has_met_any = False

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if is_view(operator) or _UNFILLED.search(str(operator)):
            return operator(*args, **kwargs)
        written = set(map(id, tensors_in(written_arguments(operator, args, kwargs))))
        args, kwargs = map_tensors(
            lambda tensor: tensor if id(tensor) in written else self._finite(tensor), (args, kwargs)
        )
        has_mask = any(map(_has_minus_infinity, leaves((args, kwargs))))
        self.has_met_any |= has_mask
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            if (finite := self._finite(tensor, has_mask)) is not tensor:
                write_into(tensor, finite)
        return result

    def _finite(self, tensor: Tensor, keeps_mask: bool = True) -> Tensor:
        if (
            not has_plain_floats(tensor)
            or (tensor < math.inf if keeps_mask else tensor.isfinite()).all()
        ):
            return tensor
        self.has_met_any = True
        # Rising values between 0 and 1 pass for probabilities, scales and the corners of a box.
        ramp = (
            torch.linspace(0.25, 0.75, tensor.numel(), device='cpu').to(tensor).view(tensor.shape)
        )
        bounded = tensor.nan_to_num(0, _FOR_INFINITY, -math.inf if keeps_mask else -_FOR_INFINITY)
        return torch.where(tensor.isnan(), ramp, bounded)


def _has_minus_infinity(value: Any) -> bool:
    if isinstance(value, Tensor):
        return has_plain_floats(value) and bool((value == -math.inf).any())
    return isinstance(value, float) and value == -math.inf
