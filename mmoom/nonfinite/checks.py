"""This rank's view of an attempt: are its values sound, and what kind of error ended it?"""

from __future__ import annotations

import math
import traceback
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.nonfinite.exceptions import is_caused_by_non_finite
from mmoom.oom.rescues.recompute import UnfitBlock
from mmoom.step.context import RunContext
from mmoom.step.recipe import Fault, Status
from mmoom.utils.tensors import alike, dense, is_finite, is_sound, magnitude, read
from mmoom.utils.trees import tensors_in

_SURELY_SOUND = 1e19  # its square is still finite in float32


class Loss(NamedTuple):
    """What one pass gave to backward, the named values that it logs, and its part's weight."""

    total: Tensor
    terms: Mapping[str, Any]
    weight: float


@torch.no_grad()
def logged_loss(losses: Sequence[Loss], device: torch.device) -> Tensor:
    """The batch's loss as the log shows it, so not divided for accumulation."""
    result = torch.zeros((), device=device)
    for total, terms, weight in losses:
        result += torch.as_tensor(terms.get('loss', total)).sum().to(result) * weight
    return result


@torch.no_grad()
def inspect_forward(
    context: RunContext, losses: Sequence[Loss], witnesses: Sequence[Tensor]
) -> tuple[float, Fault | None]:
    """Return the logged loss, and the fault if there is one. It waits for the device once."""
    values = [*(loss.total.sum() for loss in losses), *witnesses]
    values = [value.to(context.device, torch.float32) for value in values]
    loss, *checked = read([logged_loss(losses, context.device), *values])
    if all(map(math.isfinite, checked)):
        return loss, None
    return loss, Fault(
        Status.NON_FINITE, context.peers.rank, 'loss', names=_non_finite_terms(losses)
    )


@torch.no_grad()
def inspect_backward(context: RunContext) -> Fault | None:
    """Check the buffers and the gradients. On a healthy step it waits for the device once."""
    device, rank = context.device, context.peers.rank
    gradients = [dense(grad) for p in context.parameters() if (grad := p.grad) is not None]
    is_scaled, one = context.scales_gradients, torch.ones((), device=device)
    buffer_size, gradient_size, scale = read(
        [
            magnitude(context.buffers.present_values(), device),
            # In bfloat16 the loss scale grows until the squares of sound gradients overflow.
            magnitude(alike(gradients), device, order=1 if is_scaled else 2),
            context.scaler.scale(one).reshape(()) if is_scaled else one,
        ]
    )
    if not math.isfinite(buffer_size) and (names := context.buffers.spoiled()):
        return Fault(Status.NON_FINITE, rank, 'buffers', names=names)
    if gradient_size < _SURELY_SOUND * scale or all(is_sound(g, scale) for g in gradients):
        return None
    # A GradScaler drops only what is non-finite, and would apply huge gradients.
    overflowed = is_scaled and not all(map(is_finite, gradients))
    return Fault(Status.OVERFLOW if overflowed else Status.NON_FINITE, rank, 'gradients')


def classify_error(
    context: RunContext, error: Exception, part: int, *, retries_out_of_memory: bool
) -> Fault:
    rank = context.peers.rank
    if isinstance(error, UnfitBlock):
        where = 'chunks' if error.only_chunked else 'block'
        return Fault(Status.UNFIT_BLOCK, rank, where, str(error), [error.name])
    status = Status.ERROR
    if is_out_of_memory(error):
        if retries_out_of_memory:
            status = Status.OUT_OF_MEMORY
    elif context.checks_finite:
        with context.journal.optional('look for non-finite values behind an error'):
            if is_caused_by_non_finite(error):
                status = Status.NON_FINITE
    # A bare assert has no message, so its line stands in.
    message = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
    return Fault(status, rank, 'exception', f'{type(error).__name__}: {message}', part=part)


def _non_finite_terms(losses: Sequence[Loss]) -> list[str]:
    names = [
        name
        for loss in losses
        for name, value in loss.terms.items()
        if name != 'loss' and not all(tensor.isfinite().all() for tensor in tensors_in(value))
    ]
    return list(dict.fromkeys(names))
