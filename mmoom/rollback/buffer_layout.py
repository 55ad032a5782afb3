"""Where a model's buffers are. Finding them takes longer than copying them, so it is cached."""

from __future__ import annotations

import functools
import operator
from itertools import chain
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from mmoom.utils.tensors import is_strided, kind_of
from mmoom.utils.torch_private import BatchNorm, buffers_of, children_of


class Place(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    shape: torch.Size


class BufferLayout:
    """Each of `groups` holds the places whose buffers can be joined into one vector."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.modules = modules = list(model.modules())
        self._children = _Tables(list(map(children_of, modules)))
        # Deleting from these replaces their table, even if it deletes nothing.
        self._lists = [one for one in modules if isinstance(one, (nn.Sequential, nn.ModuleList))]
        self._list_tables = list(map(children_of, self._lists))
        self._buffers = _Tables(list(map(buffers_of, modules)))
        named = [(module, *item) for module in modules for item in buffers_of(module).items()]
        # Lazy ones too, which get their shape in place.
        self._present = [
            buffer for _, _, buffer in named if buffer is not None and not buffer.is_nested
        ]
        self.size = len(modules) + len(named)
        self._shapes = list(map(Tensor.size, self._present))
        self.unfilled = [(module, name) for module, name, buffer in named if buffer is None]
        self.parameters: list[Tensor] = list(model.parameters())
        self.may_rebind = [m for m in modules if buffers_of(m) and not isinstance(m, BatchNorm)]
        groups: dict[object, list[Place]] = {}
        for module, name, one in named:
            if type(one) is Tensor and is_strided(one):
                groups.setdefault(kind_of(one), []).append(Place(module, name, one, one.shape))
        self.groups = list(groups.values())
        self.tensors = [[place.buffer for place in group] for group in self.groups]

    def __reduce__(self) -> tuple[Any, ...]:
        # A Guard may be deep-copied, and a dict's view can't be.
        return BufferLayout, (self._model,)

    @functools.cached_property
    def batch_norms(self) -> dict[str, nn.Module]:
        named = self._model.named_modules()
        return {name: module for name, module in named if isinstance(module, BatchNorm)}

    def is_current(self) -> bool:
        return (
            self._children.are_unchanged()
            and all(map(operator.is_, map(children_of, self._lists), self._list_tables))
            and self._buffers.are_unchanged()
            and all(map(operator.eq, map(Tensor.size, self._present), self._shapes))
        )

    def none_was_rebound(self) -> bool:
        return self._buffers.hold_the_same()


class _Tables:
    """Do these dicts still hold the same objects? Every step asks, so it has no loop in Python."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._empty = [table for table in tables if not table]
        # A plain dict's live view, since walking an OrderedDict takes several times as long.
        self._views = [dict.values(table) for table in tables if table and isinstance(table, dict)]
        self._scripted = [table for table in tables if table and not isinstance(table, dict)]
        self._held = list(self._values())

    def are_unchanged(self) -> bool:
        return not any(self._empty) and self.hold_the_same()

    def hold_the_same(self) -> bool:
        """It leaves out those that were empty, which most are."""
        values = list(self._values())
        return len(values) == len(self._held) and all(map(operator.is_, values, self._held))

    def _values(self) -> Iterator[Any]:
        return chain(*self._views, *(table.values() for table in self._scripted))
