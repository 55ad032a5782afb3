"""Compute on the host in the precision that the device would have used.

CUDA's autocast leaves the host's tensors alone, and the CPU's own has other rules. So the device's
rules are applied here, also in regions where the call itself turns autocast on or off.
"""

from __future__ import annotations

import re
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmoom.utils.models import autocast_dtype
from mmoom.utils.patching import patched
from mmoom.utils.torch_private import OperatorMode, has_cuda_autocast_rule, written_arguments
from mmoom.utils.trees import map_tensors, tensors_in

# From ATen/autocast_mode.h. Each other operator that has a rule runs in float32.
_IN_LOW_PRECISION = re.compile(
    r'(add|b?addb|b)?mm|(add)?mv|addr|(chain_)?matmul|conv(_transpose)?[123]d|conv_tbc|convolution'
    r'|einsum|linalg_(multi_dot|vecdot)|linear|prelu|scaled_dot_product_attention'
)
_IN_WIDEST_TYPE = re.compile(
    r'addc(div|mul)|atan2|bilinear|cross|(v|tensor)?dot|grid_sampler|index_put|scatter_add'
)
# Autocast sees these by other names than a mode does: the call that they make, or are made by.
_ALIASES = dict(
    inner='tensordot',
    grid_sampler_2d='grid_sampler',
    grid_sampler_3d='grid_sampler',
    nll_loss_forward='nll_loss',
    nll_loss2d_forward='nll_loss2d',
    _softmax='softmax',
)
_HALVES = (torch.float16, torch.bfloat16)
_CAST_TYPES = (*_HALVES, torch.float32)


@contextmanager
def precision_of(device: torch.device) -> Iterator[None]:
    operators = _Operators()
    operators.dtype = autocast_dtype(device)
    with operators, _Functions(device, operators):
        yield


class _Functions(TorchFunctionMode):
    """Autocast can be read only up here. A function with no rule may call operators with one."""

    def __init__(self, device: torch.device, operators: _Operators) -> None:
        super().__init__()
        self._device, self._operators = device, operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if self._operators.is_running:  # one of TorchScript's, which came through no function
            return func(*args, **kwargs)
        dtype = self._operators.dtype = autocast_dtype(self._device)
        if dtype is None or not has_cuda_autocast_rule(name) or kwargs.get('out') is not None:
            return func(*args, **kwargs)
        with patched(self._operators, 'dtype', None):
            args, kwargs = _cast(name, dtype, args, kwargs)
            return func(*args, **kwargs)


class _Operators(OperatorMode):
    """`dtype` is that of autocast, if it applies to the operators that come next."""

    dtype: torch.dtype | None = None
    is_running = False

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with patched(self, 'is_running', True):
            return self._run(operator, args, kwargs)

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(operator)
        if (
            self.dtype
            and has_cuda_autocast_rule(name)
            and not written_arguments(operator, args, kwargs)
        ):
            args, kwargs = _cast(name, self.dtype, args, kwargs)
        try:
            return operator(*args, **kwargs)
        except RuntimeError as error:
            halves = [one.dtype for one in tensors_in((args, kwargs)) if one.dtype in _HALVES]
            if not halves or 'not implemented for' not in str(error):
                raise
        return _through_float32(operator, halves[0], args, kwargs)


def _name_of(function: Any) -> str:
    name = getattr(function, '__name__', '').partition('.')[0]
    return _ALIASES.get(name, name)


def _cast(name: str, low: torch.dtype, args: Any, kwargs: Any) -> Any:
    has_float32 = any(one.dtype is torch.float32 for one in tensors_in((args, kwargs)))
    is_low = _IN_LOW_PRECISION.fullmatch(name) or (
        _IN_WIDEST_TYPE.fullmatch(name) and not has_float32
    )
    dtype = low if is_low else torch.float32
    return map_tensors(lambda t: t.to(dtype) if t.dtype in _CAST_TYPES else t, (args, kwargs))


def _through_float32(operator: Any, half: torch.dtype, args: Any, kwargs: Any) -> Any:
    """The CPU lacks many kernels for halves. CUDA's also compute in float32, and then round."""
    wide = map_tensors(lambda t: t.float() if t.dtype in _HALVES else t, (args, kwargs))
    result = operator(*wide[0], **wide[1])
    if written := tensors_in(written_arguments(operator, args, kwargs)):
        for own, copy in zip(written, tensors_in(written_arguments(operator, *wide))):
            own.resize_(copy.shape).copy_(copy)
        return written[0] if isinstance(result, Tensor) else tuple(written)
    return map_tensors(lambda t: t.to(half) if t.dtype is torch.float32 else t, result)
