"""Every private name of torch.distributed that mmoom uses. A test fails when one moves."""

from __future__ import annotations

import re
from typing import Callable

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

# Every spelling of a collective in Python ends in one of these methods of ProcessGroup.
COLLECTIVES = [
    name
    for name in vars(getattr(dist, 'ProcessGroup', object))
    if re.match(r'_?(all_?(reduce|gather|to_?all)|broadcast|reduce|barrier|gather|scatter)', name)
]


def arm_reducer(ddp: DistributedDataParallel, outputs: list[Tensor]) -> None:
    """What DDP's forward does so that the next backward averages its gradients."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer._rebuild_buckets()
    ddp.reducer.prepare_for_backward(outputs)


def broadcast_buffers(ddp: DistributedDataParallel) -> None:
    ddp._sync_buffers()


def communication_hook(ddp: DistributedDataParallel) -> str | None:
    return ddp._get_ddp_logging_data().get('comm_hook') or None


def after_backward(callback: Callable[[], None]) -> None:
    """Call it during backward. Callbacks run in the order in which they were queued."""
    Variable._execution_engine.queue_callback(callback)
