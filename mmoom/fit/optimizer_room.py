"""Make the optimizer's step need less memory, since it can't be retried."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ContextManager

import torch
from torch.optim import Optimizer

from mmoom.fit.oom import is_out_of_memory
from mmoom.patching import patched

_SLICES = 16


def has_room(optimizer: Optimizer) -> bool:
    """Try to allocate what foreach AdamW would: two temporaries, and at first two moments."""
    updated = [p for group in optimizer.param_groups for p in group['params'] if p.grad is not None]
    try:
        _ = [torch.empty_like(p) for p in updated for _ in range(2 if p in optimizer.state else 4)]
    except Exception as error:
        if is_out_of_memory(error):
            return False
        raise
    return True


def sliced(optimizer: Optimizer) -> ContextManager[None]:
    """A foreach step allocates temporaries for a whole group, so present smaller groups.

    The update is the same for torch's own optimizers, which keep their state by parameter.
    """
    if not steps_by_group(optimizer):
        return nullcontext()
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
    return type(optimizer).__module__.startswith('torch.optim.') and 'foreach' in optimizer.defaults
