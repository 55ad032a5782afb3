"""Every private name of torch.distributed that mmoom uses. A test fails when one moves."""

from __future__ import annotations

import re
from typing import Any, Callable, ContextManager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from mmoom.utils.patching import patched

# Every spelling of a collective in Python ends in one of these methods of ProcessGroup.
COLLECTIVES = [
    name
    for name in vars(getattr(dist, 'ProcessGroup', object))
    if re.match(
        r'_?(all_?(reduce|gather|to_?all)|broadcast|reduce|(monitored_)?barrier|gather|scatter)',
        name,
    )
]
POINT_TO_POINT = ('send', 'recv', 'recv_anysource')
_FUNCTIONAL = (
    'all_reduce',
    'all_gather_into_tensor',
    'reduce_scatter_tensor',
    'all_to_all_single',
    'broadcast',
)
GATHERS_INTO_ONE_TENSOR = ('_allgather_base', 'all_gather_single')
OF_ONE_TENSOR = (*GATHERS_INTO_ONE_TENSOR, '_reduce_scatter_base', 'reduce_scatter_single')


def arm_reducer(ddp: DistributedDataParallel, outputs: list[Tensor], rebuilds: bool) -> None:
    """What DDP's forward does so that the next backward averages its gradients.

    DDP refuses to rebuild its buckets until the last round has ended.
    """
    ddp.reducer.prepare_for_forward()
    if rebuilds:
        rebuild_buckets(ddp)
    ddp.reducer.prepare_for_backward(outputs)


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """It does something only once, after DDP's first round."""
    ddp.reducer._rebuild_buckets()


def parameters_by_bucket(ddp: DistributedDataParallel) -> list[list[Tensor]]:
    """In the order of sending. For a moment it takes as much memory as the gradients."""
    return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def output_tensors(outputs: object) -> list[Tensor]:
    """Those from which DDP expects backward to start."""
    return [tensor for tensor in _find_tensors(outputs) if tensor.requires_grad]


def broadcast_buffers(ddp: DistributedDataParallel) -> None:
    ddp._sync_buffers()


def communication_hook(ddp: DistributedDataParallel) -> str | None:
    return ddp._get_ddp_logging_data().get('comm_hook') or None


def skips_unused_buckets(ddp: DistributedDataParallel) -> bool:
    """Each pass then decides which buckets are sent. A static graph always sends the same."""
    skips = getattr(ddp, 'skip_all_reduce_unused_params', False)
    return skips and ddp.find_unused_parameters and not ddp.static_graph


def is_joined(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable


def functional_collectives() -> list[Any]:
    """Those of `torch.distributed._functional_collectives`, which call the group from C++."""
    found = [getattr(torch.ops._c10d_functional, name, None) for name in _FUNCTIONAL]
    return [operator for operator in found if operator is not None]


def preceded_by(before: Callable[[], None], operator: Any) -> ContextManager[None]:
    kernel = operator._op

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            before()
        return kernel(*args, **kwargs)

    return patched(operator, '_op', call)


def after_backward(callback: Callable[[], None]) -> None:
    """Call it during backward. Callbacks run in the order in which they were queued."""
    Variable._execution_engine.queue_callback(callback)
