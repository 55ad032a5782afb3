"""See a batch that spoils BatchNorm's running statistics. The loss hardly shows it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmoom.divergence.history import FEWEST, Spike
from mmoom.step.context import RunContext
from mmoom.utils.torch_private import BatchNorm, buffer_named

# At the usual momentum, a batch needs 100 to 300 times the usual variance for this.
GROWTH = 10


class Variances:
    """It lasts for the run, since finding the layers is slow."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._layout: object = None
        self._layers: dict[str, nn.Module] = {}

    def read(self) -> dict[str, Tensor]:
        """Those of the layers that are training."""
        context = self._context
        if self._layout is not context.state.buffers.layout:
            self._layout, modules = context.state.buffers.layout, context.model.named_modules()
            self._layers = {name: one for name, one in modules if isinstance(one, BatchNorm)}
        return {
            name: variance
            for name, layer in self._layers.items()
            if layer.training
            and type(variance := buffer_named(layer, 'running_var')) is Tensor
            and variance.device == context.device
        }

    def spike_among(
        self, now: dict[str, Tensor], before: Tensor, in_new_layers: bool
    ) -> list[Spike]:
        """The first layer whose variance has leapt. A new layer's is still finding its size."""
        for (name, variance), old in zip(now.items(), before.split(list(map(len, now.values())))):
            batches = buffer_named(self._layers[name], 'num_batches_tracked')
            ratio, channel = growth(variance, old).max(0)
            if ratio > GROWTH and (in_new_layers or (batches is not None and batches > FEWEST)):
                usual = float(old[channel]) or torch.finfo().tiny
                return [Spike('variance', float(variance[channel]), usual, name)]
        return []


def growth(now: Tensor, before: Tensor) -> Tensor:
    """A channel that was dead has a variance near 0, and is no spike when it wakes."""
    return now.float() / (before.float() + 1)
