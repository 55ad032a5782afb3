"""Estimate a plan's peak memory from a profile."""

from __future__ import annotations

import math
from typing import NamedTuple

from mmoom.oom.plan import Blocks
from mmoom.oom.profile import Call, Storages


class Estimate(NamedTuple):
    """Bytes. `saved` is all that forward keeps for backward, on the device or not."""

    peak: float
    saved: float


def estimate(
    root: Call, blocks: Blocks, on_device: float | None = None, scale: float = 1, gradients: int = 0
) -> Estimate:
    """When backward reaches a call, it holds what forward saved up to there, and later gradients.

    on_device: the most saved bytes that aren't offloaded, with those of the batch.
    scale: the batch's size over that of the profile.
    gradients: the bytes of those that the step will allocate.
    """
    held = root.batch  # it outlives every plan
    batch, batch_size = set(held), sum(held.values())
    allowance = math.inf if on_device is None else max(0, on_device / scale - root.saved_batch)
    total, peak, earlier_weights = 0, 0.0, 0
    pending: list[Call | Storages] = [root]
    while pending:
        step = pending.pop()
        if isinstance(step, Call) and step.name not in blocks and step.children:
            pending.extend(reversed(step.steps))
            continue
        transient = 0.0
        if not isinstance(step, Call):
            kept = step
        elif step.name in blocks:
            kept = step.inputs
            chunks = blocks[step.name]
            # Chunks' results, and their inputs' gradients, exist twice while they are joined.
            inputs = sum(size for key, size in kept.items() if key not in batch)
            edges = 2 * max(sum(step.outputs.values()), inputs) if chunks > 1 else 0
            transient = (step.interior + step.working) / chunks + edges
        else:
            kept, transient = step.saved, step.working
        total += sum(size for key, size in kept.items() if key not in held)
        held.update(kept)
        in_use = sum(size for key, size in kept.items() if key not in batch)
        later = gradients * (1 - earlier_weights / (root.weights or 1))
        # Tensors that are fetched ahead fragment the cache, so those in use count on top of them.
        resident = min(total, allowance + in_use)
        peak = max(peak, scale * (batch_size + resident + transient) + later)
        earlier_weights += step.weights if isinstance(step, Call) else 0
    return Estimate(peak, scale * total)
