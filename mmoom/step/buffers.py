"""A copy of a model's buffers, taken before every step."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor, nn

from mmoom.step.buffer_layout import BufferLayout, Place
from mmoom.utils.forward_state import Attributes
from mmoom.utils.tensors import alike, is_sound, joined
from mmoom.utils.torch_private import BatchNorm, buffer_named, buffers_of


class Buffers:
    """Kept by module and name, since some losses rebind their buffers instead of changing them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layout = BufferLayout(model)
        self._copies: list[Tensor] = []
        self._attributes: dict[nn.Module, Attributes] = {}
        # Those that were non-finite before a step, such as masks.
        self._unchecked: set[tuple[nn.Module, str]] = set()
        self._checked = self._to_check()

    @torch.no_grad()
    def save(self) -> None:
        if not self._layout.is_current():
            self._layout = BufferLayout(self._model)
            self._checked = self._to_check()
        self._copies = list(map(joined, self._layout.tensors))
        self._attributes = {module: Attributes([module]) for module in self._layout.may_rebind}

    def present_values(self) -> list[list[Tensor]]:
        """Those that should be finite, as `alike` groups them."""
        return self._checked if self._layout.none_was_rebound() else self._to_check()

    def spoiled(self) -> list[str]:
        """The names of those that have become non-finite."""
        prefixes = {module: name for name, module in self._model.named_modules()}
        names, masks = [], set()
        for (module, name, _, _), before in self._saved():
            now = buffer_named(module, name)
            if now is not None and now.is_floating_point() and not is_sound(now):
                # An attention mask that is built on first use has only negative infinities.
                if is_sound(before) and not is_sound(now.clamp(min=0)):
                    names.append(f'{prefixes.get(module, "")}.{name}'.lstrip('.'))
                else:
                    masks.add((module, name))
        if not names:
            self._unchecked |= masks
            self._checked = self._to_check()
        return names

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name, buffer, shape), before in self._saved():
            # A table that is built for a new input size has that size noted beside it.
            if buffer_named(module, name) is not buffer and module in self._attributes:
                self._attributes[module].restore()
            buffers_of(module)[name] = buffer
            if buffer.shape != shape:
                buffer.data = before.clone()
            elif 0 not in buffer.stride():  # an expanded tensor can't have been written to
                buffer.copy_(before)
        # The model may have noted that it filled one, so only what is useless is taken back.
        for module, name in self._layout.unfilled:
            now = buffer_named(module, name)
            if now is not None and now.layout == torch.strided and now.isnan().any():
                buffers_of(module)[name] = None
        for module in self._layout.lazy:
            if isinstance(module, BatchNorm):  # it is one only once it has run
                module.reset_running_stats()

    def _to_check(self) -> list[list[Tensor]]:
        found = (
            buffer_named(module, name)
            for group in self._layout.groups
            for module, name, _, _ in group
            if (module, name) not in self._unchecked
        )
        return alike(one for one in found if one is not None and one.is_floating_point())

    def _saved(self) -> Iterator[tuple[Place, Tensor]]:
        for group, copy in zip(self._layout.groups, self._copies):
            for place, values in zip(group, copy.split([one.shape.numel() for one in group])):
                yield place, values.view(place.shape)
