"""Make the optimizer's step need less memory, since it can't be retried."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.utils.torch_patches import wrapped_foreach_steps

_SLICES = 16


def has_room(optimizer: Optimizer) -> bool:
    """Try to allocate what a foreach step would: temporaries, and at first as much state."""
    if 'foreach' not in getattr(optimizer, 'defaults', ()):
        return True
    copies = 1 if isinstance(optimizer, torch.optim.SGD) else 2
    updated = [p for group in optimizer.param_groups for p in group['params'] if p.grad is not None]
    wanted = [*updated, *(p for p in updated if p not in optimizer.state)] * copies
    return if_it_fits(lambda: [torch.empty_like(parameter) for parameter in wanted]) is not None


def sliced(optimizer: Optimizer) -> ContextManager[None]:
    """A foreach step allocates temporaries for a whole group, so give it a part at a time.

    That happens below the optimizer's `step`, so wrappers, subclasses and hooks see no change.
    """
    most = sum(p.numel() for group in optimizer.param_groups for p in group['params']) / _SLICES

    def in_slices(
        step: Callable[..., None], parameters: list[Tensor], *args: Any, **kw: Any
    ) -> None:
        for rows in _slices(parameters, most):
            # Each list has an item for each parameter, or is empty.
            parts = [arg[rows] if isinstance(arg, list) else arg for arg in args]
            step(parameters[rows], *parts, **kw)
            for whole, part in zip(args, parts):  # SGD returns new momentum buffers in its list
                if isinstance(whole, list):
                    whole[rows] = part

    return wrapped_foreach_steps(in_slices)


def _slices(parameters: list[Tensor], most: float) -> Iterator[slice]:
    start = filled = 0
    for index, parameter in enumerate(parameters):
        if filled and filled + parameter.numel() > most:
            yield slice(start, index)
            start, filled = index, 0
        filled += parameter.numel()
    yield slice(start, len(parameters))
