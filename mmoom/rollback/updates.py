"""A copy of what several optimizers change, since a fault may come after one of them has stepped.

The weights are copied before the step, because a model may also clip or average them itself. An
optimizer's state is copied just before it steps, when its backward has freed the activations.
"""

from __future__ import annotations

import sys
from typing import Any, Collection, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.memory.host_copies import copy_to_host
from mmoom.rollback.forward_state import Attributes
from mmoom.rollback.objects import is_a, reachable
from mmoom.rollback.optimizers import SeveralOptimizers
from mmoom.rollback.snapshot import Snapshot
from mmoom.rollback.spare_memory import SpareMemory
from mmoom.utils.tensors import group_by_kind, is_strided, write_into


def changing_weights(trained: Sequence[Tensor], everyone: Sequence[Tensor]) -> list[Tensor]:
    """The trained ones, and those that may be their averages, since they have the same shapes.

    An average may start to move at any iteration, so the first steps can't be trusted to show it.
    """
    shapes = {one.shape for one in trained if not is_lazy(one)}
    return [one for one in everyone if not is_lazy(one) and one.shape in shapes]


class UpdateCopy:
    """`stepped` has the state of each optimizer that has stepped in this attempt.

    size: after `release`, the bytes that it held.
    """

    def __init__(
        self,
        optimizers: SeveralOptimizers,
        weights: Sequence[Tensor],
        parameters: Sequence[Tensor],
        on_host: bool,
        spare: SpareMemory,
    ) -> None:
        """Each of the `parameters` gets its `requires_grad` back."""
        self.ids = set(map(id, weights))
        self.stepped: dict[Optimizer, _Values] = {}
        self._spare, self._may_keep_memory = spare, not on_host
        self._weights = _Values(weights, on_host, spare)
        self._trainable = [(one, one.requires_grad) for one in parameters]
        self._attributes = Attributes(optimizers.members)
        self._settings = [(group, dict(group)) for group in optimizers.param_groups]
        self._scalers = Snapshot.of([vars(one) for one in optimizers.scalers], with_large=True)
        self.size = 0

    @property
    def is_on_device(self) -> bool:
        return any(one.is_on_device for one in self._all())

    def before_update(self, optimizer: Optimizer, on_host: bool) -> None:
        """If it steps again in this attempt, the first copy is still the one to go back to."""
        if optimizer not in self.stepped:
            held = reachable(vars(optimizer).values(), stop_at=self.ids, most=sys.maxsize)
            self.stepped[optimizer] = _Values(held, on_host, self._spare)

    def move_to_host(self) -> int:
        """Return the bytes that this frees on the device."""
        return sum(one.move_to_host() for one in self._all())

    def restore(self) -> None:
        self._spare.free()  # memory may be short
        self._may_keep_memory = False
        self._attributes.restore()
        self._scalers.restore()
        for one in self._all():
            one.restore()
        self.stepped.clear()
        for group, settings in self._settings:  # the model may have a scheduler of its own
            group.clear()
            group.update(settings)
        for parameter, is_trainable in self._trainable:
            if parameter.requires_grad != is_trainable:
                parameter.requires_grad_(is_trainable)

    def release(self) -> None:
        self.size = sum(one.size for one in self._all())
        for one in self._all() if self._may_keep_memory else ():
            one.give_memory_to(self._spare)
        self._weights = _Values([], True, self._spare)
        self.stepped.clear()

    def _all(self) -> list[_Values]:
        return [self._weights, *self.stepped.values()]


class _Values:
    """Unlike a `Snapshot`, it keeps large tensors on the device while there is room."""

    @torch.no_grad()
    def __init__(self, objects: Collection[Any], on_host: bool, spare: SpareMemory) -> None:
        plain: list[Tensor] = []
        others: list[Any] = []
        for item in objects:
            (plain if is_a(item, Tensor) and is_strided(item) else others).append(item)
        groups = group_by_kind(plain)
        self._others = Snapshot(others, with_large=True)
        self._tensors = [tensor for group in groups for tensor in group]
        self._storages = [tensor.data for tensor in self._tensors]

        def copies() -> list[Tensor]:
            return [copy for group in groups for copy in spare.copies(group)]

        values = None if on_host else if_it_fits(copies)
        self._values = list(map(copy_to_host, self._tensors)) if values is None else values

    @property
    def size(self) -> int:
        return sum(values.numel() * values.element_size() for values in self._values)

    @property
    def is_on_device(self) -> bool:
        return any(values.device.type != 'cpu' for values in self._values)

    def move_to_host(self) -> int:
        if not self.is_on_device:
            return 0
        self._values = list(map(copy_to_host, self._values))
        return self.size

    def give_memory_to(self, spare: SpareMemory) -> None:
        spare.take_back(self._tensors, self._values)

    @torch.no_grad()
    def restore(self) -> None:
        self._others.restore()
        for tensor, storage, values in zip(self._tensors, self._storages, self._values):
            tensor.data = storage  # the step may have given it another
            write_into(tensor, values)
