"""Check indices before an operator uses them. On CUDA a bad one ruins the process."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from mmoom.utils.torch_private import OperatorMode

_ALONG_A_DIMENSION = re.compile(r'gather|scatter(_add|_reduce)?|index_(select|add|copy|fill)')


class IndexChecks(OperatorMode):
    """Raises IndexError where the device would assert. It waits for the device at each check."""

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = operator.__name__.split('.')[0].strip('_')
        if _ALONG_A_DIMENSION.fullmatch(name) and args[0].dim():
            _require(args[2], 0, args[0].shape[args[1]])
        elif name in ('index', 'index_put', 'index_put_impl'):
            _require_indices(args[0], args[1])
        elif name.startswith('nll_loss') and not name.endswith('backward'):
            ignored = args[4] if len(args) > 4 else -100
            _require(args[1][args[1] != ignored], 0, args[0].shape[min(1, args[0].dim() - 1)])
        elif name == 'embedding':
            _require(args[1], 0, len(args[0]))
        elif name == 'one_hot' and len(args) > 1 and args[1] > 0:
            _require(args[0], 0, args[1])
        elif name == 'binary_cross_entropy' and bool(((args[1] < 0) | (args[1] > 1)).any()):
            raise IndexError('a target of binary cross-entropy is out of bounds')
        return operator(*args, **kwargs)


def _require_indices(tensor: Tensor, indices: Any) -> None:
    dimension = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dimension < tensor.dim():
            _require(index, -tensor.shape[dimension], tensor.shape[dimension])
        dimension += index.dim() if is_mask else 1


def _require(index: Tensor, low: int, end: int) -> None:
    if len(wrong := index[(index < low) | (index >= end)]):
        raise IndexError(f'index {int(wrong[0])} is out of bounds for size {end}')
