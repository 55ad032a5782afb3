"""See a batch that spoils BatchNorm's running statistics. The loss hardly shows it."""

from __future__ import annotations

import torch
from torch import Tensor

from mmoom.divergence.history import FEWEST, Spike
from mmoom.memory.allocation_errors import with_second_try
from mmoom.step.context import RunContext
from mmoom.utils.torch_private import buffer_named

# At the usual momentum, a batch needs 100 to 300 times the usual variance for this.
GROWTH = 10


class Variances:
    """Those of the layers that are training. It copies their values, to compare them later."""

    def __init__(self, context: RunContext) -> None:
        self._layers = context.state.buffers.layout.batch_norms
        self._now = {
            name: variance
            for name, layer in self._layers.items()
            if layer.training
            and type(variance := buffer_named(layer, 'running_var')) is Tensor
            and variance.device == context.device
        }
        self._before = with_second_try(self._joined) if self._now else None

    def largest_growth(self) -> list[Tensor]:
        """One scalar, or none if no layer is training."""
        return [] if self._before is None else [_growth(self._joined(), self._before).max()]

    def spikes(self, in_new_layers: bool) -> list[Spike]:
        """The first layer whose variance has leapt. A new layer's is still finding its size."""
        assert self._before is not None
        befores = self._before.split(list(map(len, self._now.values())))
        for (name, variance), old in zip(self._now.items(), befores):
            batches = buffer_named(self._layers[name], 'num_batches_tracked')
            ratio, channel = _growth(variance, old).max(0)
            if ratio > GROWTH and (in_new_layers or (batches is not None and batches > FEWEST)):
                usual = float(old[channel]) or torch.finfo().tiny
                return [Spike('variance', float(variance[channel]), usual, name)]
        return []

    def _joined(self) -> Tensor:
        return torch.cat(list(self._now.values()))


def _growth(now: Tensor, before: Tensor) -> Tensor:
    """A channel that was dead has a variance near 0, and is no spike when it wakes."""
    return now.float() / (before.float() + 1)
