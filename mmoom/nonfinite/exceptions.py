"""Decide whether non-finite values are why an exception was raised."""

from __future__ import annotations

import re
import traceback
from typing import Any, Iterator

import numpy as np
from torch import Tensor

from mmoom.utils.autograd import locals_of

# What checks on values raise. A KeyError or a TypeError is a bug, whatever the batch holds.
_VALUE_ERRORS = (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError)
_FATAL_DEVICE_ERROR = re.compile(r'CUDA error|HIP error|device-side assert|illegal memory')
_ABOUT_NON_FINITE = re.compile(
    r'\bnans?\b|\binfs?\b|is_?nan|is_?inf|finite|infinity|infeasible|invalid numeric', re.IGNORECASE
)
# Complaints that a NaN causes without being named, since it fails every comparison.
_ABOUT_RANGE = re.compile(
    r'[<>]|between|out of (range|bounds)|positive|negative|constraint|converge', re.IGNORECASE
)
_NEAR_FRAMES = 2


def is_caused_by_non_finite(error: Exception) -> bool:
    """True if the failed check is about values, and the code's variables held non-finite ones.

    Masks hold infinities and some targets hold NaN, so such values alone prove nothing.
    """
    if not isinstance(error, _VALUE_ERRORS) or _FATAL_DEVICE_ERROR.search(str(error)):
        return False
    words = f'{error} {traceback.extract_tb(error.__traceback__)[-1].line}'
    if _ABOUT_NON_FINITE.search(words):
        return any(not _finite(values).all() for values in _floats(error, frames=None))
    if _ABOUT_RANGE.search(words):
        return any((values != values).any() for values in _floats(error, _NEAR_FRAMES))
    return False


def _floats(error: Exception, frames: int | None) -> Iterator[Any]:
    for value in locals_of(error, frames):
        if isinstance(value, Tensor):
            if value.is_floating_point() and not value.is_sparse:
                yield value.detach()
        elif isinstance(value, (np.ndarray, np.floating)) and value.dtype.kind == 'f':
            yield value
        elif isinstance(value, float) and value != value:
            yield np.float64(value)


def _finite(values: Any) -> Any:
    return values.isfinite() if isinstance(values, Tensor) else np.isfinite(values)
