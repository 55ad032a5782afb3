"""Make the optimizer's step need less memory, since it can't be retried."""

from __future__ import annotations

from typing import Any, ContextManager

import torch
from torch.optim import Optimizer

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.utils.patching import patched

_SLICES = 16


def has_room(optimizer: Optimizer) -> bool:
    """Try to allocate what a foreach step would: temporaries, and at first as much state."""
    copies = 1 if isinstance(optimizer, torch.optim.SGD) else 2
    updated = [p for group in optimizer.param_groups for p in group['params'] if p.grad is not None]
    wanted = [*updated, *(p for p in updated if p not in optimizer.state)] * copies
    return if_it_fits(lambda: [torch.empty_like(parameter) for parameter in wanted]) is not None


def sliced(optimizer: Optimizer) -> ContextManager[None]:
    """A foreach step allocates temporaries for a whole group, so present smaller groups."""
    most = sum(p.numel() for group in optimizer.param_groups for p in group['params']) / _SLICES
    groups: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        filled = float('inf')
        for parameter in group['params']:
            if filled + parameter.numel() > most:
                groups.append({**group, 'params': []})
                filled = 0
            groups[-1]['params'].append(parameter)
            filled += parameter.numel()
    return patched(optimizer, 'param_groups', groups)


def steps_by_group(optimizer: Optimizer) -> bool:
    """torch's own optimizers keep their state by parameter, so slices give the same update."""
    return type(optimizer).__module__.startswith('torch.optim.') and 'foreach' in optimizer.defaults
