"""A copy of a model's buffers, taken before every step."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer

from mmoom.finite.check import alike, is_sound
from mmoom.torch_private import (
    BatchNorm,
    all_modules,
    buffer_named,
    buffers_in,
    buffers_of,
    children_in,
    flatten,
)


class _Place(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    shape: torch.Size


class _Layout:
    """Where the buffers are. Finding that out takes longer than copying them, so it is kept."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = all_modules(model)
        self._children = children_in(self._modules)
        self._owners = [module for module in self._modules if buffers_of(module)]
        self._listed = buffers_in(self._owners)
        # Lazy ones too, which get their shape in place.
        self._present = [buffer for buffer in self._listed if buffer is not None]
        self._shapes = list(map(Tensor.size, self._present))
        named = [(module, *item) for module in self._owners for item in buffers_of(module).items()]
        self.places = [
            _Place(module, name, buffer, buffer.shape)
            for module, name, buffer in named
            if type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_quantized
        ]
        self.unfilled = [(module, name) for module, name, buffer in named if buffer is None]
        self.lazy = [module for module, _, one in named if isinstance(one, UninitializedBuffer)]
        self.groups = alike(place.buffer for place in self.places)

    def is_current(self) -> bool:
        return (
            _identical(children_in(self._modules), self._children)
            and _identical(buffers_in(self._modules), self._listed)
            and list(map(Tensor.size, self._present)) == self._shapes
        )

    def none_was_rebound(self) -> bool:
        return _identical(buffers_in(self._owners), self._listed)


class Buffers:
    """Kept by module and name, since some losses rebind their buffers instead of changing them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layout = _Layout(model)
        self._copies: list[Tensor] = []
        # Those that were non-finite before a step, such as masks.
        self._unchecked: set[tuple[nn.Module, str]] = set()
        self._checked = self._to_check()

    @torch.no_grad()
    def save(self) -> None:
        if not self._layout.is_current():
            self._layout = _Layout(self._model)
            self._checked = self._to_check()
        self._copies = [_joined(group) for group in self._layout.groups]

    @torch.no_grad()
    def present_values(self) -> list[Tensor]:
        groups = self._checked if self._layout.none_was_rebound() else self._to_check()
        return [_joined(group) for group in groups]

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
            for module, name, _, _ in self._layout.places
            if (module, name) not in self._unchecked
        )
        return alike(one for one in found if one is not None and one.is_floating_point())

    def _saved(self) -> list[tuple[_Place, Tensor]]:
        places = self._layout.places
        sizes = {id(place.buffer): place.shape.numel() for place in places}
        values = {
            id(buffer): part
            for group, copy in zip(self._layout.groups, self._copies)
            for buffer, part in zip(group, copy.split([sizes[id(buffer)] for buffer in group]))
        }
        return [(place, values[id(place.buffer)].view(place.shape)) for place in places]


def _identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _joined(buffers: list[Tensor]) -> Tensor:
    """Most buffers are vectors, for which making flat views first would double the time."""
    return torch.cat(buffers) if set(map(Tensor.dim, buffers)) == {1} else flatten(buffers)
