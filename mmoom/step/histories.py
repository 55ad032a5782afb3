"""What modules keep outside their buffers: DropBlock counts its calls, Dynamic R-CNN lists IoUs."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from mmoom.states import Attributes


class Keeper(NamedTuple):
    module: nn.Module
    lists: list[str]


def history_keepers(model: nn.Module) -> list[Keeper]:
    """Copying every module at every step is too slow. Counters start at 0, and histories empty."""
    keepers = []
    for module in model.modules():
        if type(module).__module__.startswith('torch.') or isinstance(module, LazyModuleMixin):
            continue
        lists = [name for name, value in vars(module).items() if type(value) is list and not value]
        if lists or any(type(value) is int and value == 0 for value in vars(module).values()):
            keepers.append(Keeper(module, lists))
    return keepers


class Histories:
    """The keepers' attributes, and how long their lists are. A list may be too long to copy."""

    def __init__(self, keepers: Sequence[Keeper]) -> None:
        self._attributes = Attributes(module for module, _ in keepers)
        values = [vars(module).get(name) for module, names in keepers for name in names]
        self._lengths = [(value, len(value)) for value in values if type(value) is list]

    def restore(self) -> None:
        self._attributes.restore()
        for history, length in self._lengths:
            del history[length:]
