"""The gradients from before a step."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.memory.host_copies import copy_to_host
from mmoom.utils.tensors import bytes_of, is_strided
from mmoom.utils.torch_private import copies, local_shard, version

Zeros = Mapping[int, int]  # the id and version of each gradient that is known to be zero


class Gradients:
    """Those that are neither None nor zero are copied. Most runs have them only in accumulation."""

    def __init__(self, leaves: Sequence[Tensor], zeros: Zeros, on_host: bool) -> None:
        self._leaves = leaves
        self._before = [leaf.grad for leaf in leaves]
        self._zero: list[Tensor] = []
        self._kept: list[Tensor] = []
        for gradient in self._before:
            if gradient is not None:
                is_zero = zeros.get(id(gradient)) == version(gradient)
                (self._zero if is_zero else self._kept).append(local_shard(gradient))
        values = self._copy_on_device() if self._kept and not on_host else None
        self.are_on_host = values is None and bool(self._kept)
        self._values = list(map(copy_to_host, self._kept) if values is None else values)

    @property
    def are_on_device(self) -> bool:
        return any(value.device.type != 'cpu' for value in self._values)

    def move_to_host(self) -> int:
        """Return the bytes that this frees on the device."""
        if not self.are_on_device:
            return 0
        self._values = list(map(copy_to_host, self._values))
        return bytes_of(self._values)

    def now_and_before(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each present gradient, with its values from before the step unless those were zero."""
        values = dict(zip(map(id, self._kept), self._values))
        for leaf, before in dict(zip(self._leaves, self._before)).items():  # each leaf once
            if leaf.grad is not None:
                yield leaf.grad, values.get(id(before))

    @torch.no_grad()
    def restore(self) -> None:
        for leaf, gradient in zip(self._leaves, self._before):
            leaf.grad = gradient
        for gradient in self._zero:
            gradient.zero_()
        for gradient, values in zip(self._kept, self._values):
            # Only an empty sparse tensor can take the layout that `zero_` may have left.
            (gradient.zero_() if gradient.is_sparse else gradient).copy_(values)

    def release(self) -> None:
        self._before, self._zero, self._kept, self._values = [], [], [], []

    @torch.no_grad()
    def _copy_on_device(self) -> Sequence[Tensor] | None:
        if all(map(is_strided, self._kept)):
            return if_it_fits(lambda: copies(self._kept))
        return if_it_fits(lambda: [gradient.clone() for gradient in self._kept])
