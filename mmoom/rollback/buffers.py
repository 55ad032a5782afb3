"""A copy of a model's buffers, taken before every step."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor, nn

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.rollback.buffer_layout import BufferLayout, Place
from mmoom.rollback.fingerprints import fingerprints
from mmoom.rollback.forward_state import Attributes
from mmoom.utils.tensors import are_identical, floats_in, group_by_kind, joined, write_into
from mmoom.utils.torch_private import buffer_named, buffers_of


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
        self._copies = []  # their room is needed
        self._copies = list(map(_copy_of, self.layout.tensors))
        self._attributes = {module: Attributes([module]) for module in self.layout.may_rebind}

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name, buffer, shape), before in self.saved():
            # A module that rebuilds a buffer for a new input size keeps that size in an attribute.
            if buffer_named(module, name) is not buffer and module in self._attributes:
                self._attributes[module].restore()
            buffers_of(module)[name] = buffer
            if buffer.shape != shape:
                buffer.data = before.to(buffer.device, copy=True)
            elif buffer.is_cuda or not are_identical(buffer, before):  # a file may be read-only
                write_into(buffer, before)
        # The model may remember that it filled a buffer, so only an unusable one is emptied again.
        for module, name in self.layout.unfilled:
            now = buffer_named(module, name)
            if any(values.isnan().any() for values in floats_in(now)):
                buffers_of(module)[name] = None

    @torch.no_grad()
    def checksums(self) -> Any:
        now = [buffer_named(*place[:2]) for group in self.layout.groups for place in group]
        return fingerprints({'': map(joined, group_by_kind(b for b in now if b is not None))})

    def saved(self) -> Iterator[tuple[Place, Tensor]]:
        """Each buffer's place, and its values from before the step."""
        for group, copy in zip(self.layout.groups, self._copies):
            for place, values in zip(group, copy.split([one.shape.numel() for one in group])):
                yield place, values.view(place.shape)


def _copy_of(group: list[Tensor]) -> Tensor:
    if (copy := if_it_fits(lambda: joined(group))) is not None:
        return copy
    return joined([buffer.cpu() for buffer in group])
