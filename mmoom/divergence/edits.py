"""See which weights the user's own code changes between steps, so that no rewind undoes that."""

from __future__ import annotations

from contextlib import suppress
from itertools import chain, compress
from typing import Sequence, Tuple, Union

import torch
from torch import Tensor, nn

from mmoom.step.context import RunContext
from mmoom.step.monitor import Check
from mmoom.utils.tensors import has_plain_floats
from mmoom.utils.torch_private import BatchNorm, buffer_named, local_shard, norms, versions

# A parameter stands for itself, so one that replaces it is another. A buffer may be rebound.
Key = Union[Tensor, Tuple[nn.Module, str]]


class Edits:
    """A change through `.data` shows only in the values, so it compares each tensor's norm.

    BatchNorm's statistics are left out: they follow the weights.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._layout: object = None
        self._groups: list[list[Tensor]] = []
        self._parameters: list[Tensor] = []
        self._buffers: list[tuple[nn.Module, str]] = []
        self._norms: Tensor | None = None
        self._marks: list[tuple[int, int]] = []
        self._differs: Tensor | None = None
        self._by_value: set[Key] = set()
        self._since_update: set[Key] = set()
        self._before_update: set[Key] = set()

    @torch.no_grad()
    def note_own_change(self) -> None:
        """The weights are now as an update or a rewind has left them. It has no host sync."""
        self._norms = None
        if (layout := self._context.state.buffers.layout) is not self._layout:
            groups: dict[object, list[Tensor]] = {}
            for one in layout.parameters:
                if has_plain_floats(local_shard(one)):
                    groups.setdefault(
                        (one.device, one.dtype, one.ndim == 1 and len(one)), []
                    ).append(one)
            self._layout, self._groups = layout, list(groups.values())
            self._parameters = list(chain(*self._groups))
            places = (place[:2] for group in layout.groups for place in group)
            self._buffers = [place for place in places if not isinstance(place[0], BatchNorm)]
        self._norms = self._read()
        self.note_restored()

    def note_restored(self) -> None:
        """The weights were written to, and have their values back."""
        self._marks = _marks_of(self._parameters)

    @torch.no_grad()
    def check(self) -> Check | None:
        """The host reads which tensors differ only when those are others than last time."""
        if self._norms is None:
            return None
        differs = self._read() != self._norms
        if self._differs is None or self._differs.shape != differs.shape:
            self._differs, self._by_value = torch.zeros_like(differs), set()
        is_news = differs != self._differs

        def note(values: list[float]) -> None:
            if values[0]:
                keys: list[Key] = [*self._parameters, *self._buffers]
                self._by_value = set(compress(keys, differs.tolist()))
            self._differs = differs
            self._since_update |= self._by_value
            # An update that was undone has left its marks too.
            has_marks = not self._context.has_several_optimizers
            if has_marks and (marks := _marks_of(self._parameters)) != self._marks:
                written = (now != before for now, before in zip(marks, self._marks))
                self._since_update.update(compress(self._parameters, written))

        return Check([is_news.any().float()], note)

    def to_keep(self, has_updated: bool) -> set[Key]:
        """The tensors whose present values a rewind must keep.

        Code that changes a tensor at every update, as clipping does, will do so after a rewind too.
        So only the start and the end of such a series count.
        """
        now, before = self._since_update, self._before_update
        if not has_updated:
            return now - before
        self._since_update, self._before_update = set(), now
        return now ^ before

    def _read(self) -> Tensor:
        device = self._context.device
        found = list(map(_norms_in, self._groups))
        if self._buffers:
            found.append(
                torch.stack([_sum_of(buffer_named(*one), device) for one in self._buffers])
            )
        joined = [values.to(device, torch.float32) for values in found]
        return torch.cat(joined).nan_to_num() if joined else torch.zeros(0, device=device)


def _norms_in(group: list[Tensor]) -> Tensor:
    """Most tensors are biases and scales, and one copy is faster than a norm for each."""
    group = list(map(local_shard, group))
    if group[0].ndim == 1:
        with suppress(RuntimeError):  # pruning may have changed a length since they were grouped
            return torch.stack(group).norm(2, dim=1)
    return torch.stack(list(norms(group)))


def _marks_of(parameters: Sequence[Tensor]) -> list[tuple[int, int]]:
    """They show a change that keeps the norm, such as another order of the classes."""
    return list(zip(versions(parameters), map(Tensor.data_ptr, map(local_shard, parameters))))


def _sum_of(buffer: Tensor | None, device: torch.device) -> Tensor:
    if buffer is None or buffer.is_complex() or buffer.device != device:
        return torch.zeros((), device=device)
    return buffer.sum(dtype=torch.float32)
