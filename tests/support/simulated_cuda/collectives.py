"""Sends the device's collectives over gloo, so that DDP and SyncBatchNorm run on it."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist

from tests.support.simulated_cuda.state import state
from tests.support.simulated_cuda.storage import map_tensors, on_host

_LIBRARY = torch.library.Library('c10d', 'IMPL')


def _over_gloo(operator: Any, *args: Any) -> Any:
    state.require_working()
    with torch._C._DisableTorchDispatch():
        host_args = map_tensors(on_host, args)
        if operator is torch.ops.c10d._allgather_base_.default:  # NCCL ignores shapes
            host_args = map_tensors(lambda tensor: tensor.view(-1), host_args)
        result = operator(*host_args)
    return (args[0], result[1]) if isinstance(result, tuple) else result


def install() -> None:
    for name in ('allreduce_', 'broadcast_', 'allgather_', '_allgather_base_', 'barrier'):
        operator = getattr(torch.ops.c10d, name).default
        kernel = functools.partial(_over_gloo, operator)
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # of the override
            _LIBRARY.impl(operator, kernel, 'CUDA', allow_override=True)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # it needs CUDA's events
