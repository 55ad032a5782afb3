"""A copy of a model's buffers, taken before every step."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmoom.finite.check import is_sound
from mmoom.torch_private import all_modules, buffers_of, flatten


class _Place(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    shape: torch.Size


class Buffers:
    """Kept by module and name, since some losses rebind their buffers instead of changing them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._owners: list[nn.Module] = []
        self._listed: list[Tensor | None] = []
        self._places: list[list[_Place]] = []  # grouped by `_kind`
        self._grouped: list[list[Tensor]] = []
        self._copies: list[Tensor] = []
        self._checked: list[list[Tensor]] = []
        # Those that were non-finite before a step, such as masks.
        self._unchecked: set[tuple[nn.Module, str]] = set()

    @torch.no_grad()
    def save(self) -> None:
        self._owners = [module for module in all_modules(self._model) if buffers_of(module)]
        # Sorting the buffers takes longer than copying them, and they are nearly always the same.
        if self._have_changed():
            self._sort()
        self._copies = [_joined(group) for group in self._grouped]

    @torch.no_grad()
    def present_values(self) -> list[Tensor]:
        groups = self._to_check() if self._have_changed() else self._checked
        return [_joined(group) for group in groups]

    def spoiled(self) -> list[str]:
        """The names of those that have become non-finite."""
        prefixes = {module: name for name, module in self._model.named_modules()}
        names, masks = [], set()
        for (module, name, _, _), before in self._saved():
            now = buffers_of(module).get(name)
            if now is not None and now.is_floating_point() and not is_sound(now):
                # An attention mask that is built on first use has only negative infinities.
                if is_sound(before) and not is_sound(now.clamp(min=0)):
                    names.append(f'{prefixes.get(module, "")}.{name}'.lstrip('.'))
                else:
                    masks.add((module, name))
        if not names:
            self._unchecked |= masks
            self._listed = []
        return names

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name, buffer, shape), before in self._saved():
            buffers_of(module)[name] = buffer
            if buffer.shape != shape:
                buffer.data = before.clone()
            elif 0 not in buffer.stride():  # an expanded tensor can't have been written to
                buffer.copy_(before)

    def _list(self) -> list[Tensor | None]:
        return [buffer for module in self._owners for buffer in buffers_of(module).values()]

    def _have_changed(self) -> bool:
        now = self._list()
        if len(now) != len(self._listed) or not all(map(operator.is_, now, self._listed)):
            return True
        return any(place.buffer.shape != place.shape for group in self._places for place in group)

    def _sort(self) -> None:
        groups: dict[object, list[_Place]] = defaultdict(list)
        for module in self._owners:
            for name, buffer in buffers_of(module).items():
                if type(buffer) is Tensor and not buffer.is_sparse and not buffer.is_quantized:
                    groups[_kind(buffer)].append(_Place(module, name, buffer, buffer.shape))
        self._listed, self._places = self._list(), list(groups.values())
        self._grouped = [[place.buffer for place in group] for group in self._places]
        self._checked = self._to_check()

    def _to_check(self) -> list[list[Tensor]]:
        found = (
            buffers_of(module).get(name)
            for group in self._places
            for module, name, _, _ in group
            if (module, name) not in self._unchecked
        )
        groups: dict[object, list[Tensor]] = defaultdict(list)
        for buffer in found:
            if buffer is not None and buffer.is_floating_point():
                groups[_kind(buffer)].append(buffer)
        return list(groups.values())

    def _saved(self) -> list[tuple[_Place, Tensor]]:
        return [
            (place, values.view(place.shape))
            for group, copy in zip(self._places, self._copies)
            for place, values in zip(group, copy.split([place.shape.numel() for place in group]))
        ]


def _kind(buffer: Tensor) -> object:
    return buffer.device, buffer.dtype, buffer.dim() == 1


def _joined(buffers: list[Tensor]) -> Tensor:
    """Most buffers are vectors, for which making flat views first would double the time."""
    return torch.cat(buffers) if buffers[0].dim() == 1 else flatten(buffers)
