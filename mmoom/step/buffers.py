"""A copy of a model's buffers, taken before every step."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor, nn

from mmoom.step.buffer_layout import BufferLayout, Place
from mmoom.utils.forward_state import Attributes
from mmoom.utils.tensors import joined
from mmoom.utils.torch_private import BatchNorm, buffer_named, buffers_of


class Buffers:
    """Kept by module and name, since some losses rebind their buffers instead of changing them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.layout = BufferLayout(model)
        self._copies: list[Tensor] = []
        self._attributes: dict[nn.Module, Attributes] = {}

    @torch.no_grad()
    def save(self) -> None:
        if not self.layout.is_current():
            self.layout = BufferLayout(self._model)
        self._copies = list(map(joined, self.layout.tensors))
        self._attributes = {module: Attributes([module]) for module in self.layout.may_rebind}

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name, buffer, shape), before in self.saved():
            # A module that rebuilds a buffer for a new input size keeps that size in an attribute.
            if buffer_named(module, name) is not buffer and module in self._attributes:
                self._attributes[module].restore()
            buffers_of(module)[name] = buffer
            if buffer.shape != shape:
                buffer.data = before.clone()
            elif 0 not in buffer.stride():  # an expanded tensor can't have been written to
                buffer.copy_(before)
        # The model may remember that it filled a buffer, so only an unusable one is emptied again.
        for module, name in self.layout.unfilled:
            now = buffer_named(module, name)
            if now is not None and now.layout == torch.strided and now.isnan().any():
                buffers_of(module)[name] = None
        for module in self.layout.lazy:
            if isinstance(module, BatchNorm):  # a lazy module becomes one when it first runs
                module.reset_running_stats()

    def saved(self) -> Iterator[tuple[Place, Tensor]]:
        """Each buffer's place, and its values from before the step."""
        for group, copy in zip(self.layout.groups, self._copies):
            for place, values in zip(group, copy.split([one.shape.numel() for one in group])):
                yield place, values.view(place.shape)
