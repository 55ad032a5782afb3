"""Copies of CPU tensors, made in the memory of the last step's copies."""

from __future__ import annotations

from collections import defaultdict
from typing import Hashable, Iterable, Sequence

from torch import Tensor

from mmoom.utils.tensors import is_small
from mmoom.utils.torch_private import copies


class SpareMemory:
    """A GPU's allocator keeps freed memory. The CPU's returns large blocks to the system.

    Getting them back, page by page, takes several times as long as the copy itself.
    """

    def __init__(self) -> None:
        self._spare: dict[Hashable, list[Tensor]] = defaultdict(list)

    def copies(self, group: list[Tensor]) -> Sequence[Tensor]:
        """They share a device. Call it under `no_grad`."""
        return list(map(self._copy, group)) if group[0].device.type == 'cpu' else copies(group)

    def take_back(self, tensors: Iterable[Tensor], their_copies: Iterable[Tensor]) -> None:
        for tensor, copy in zip(tensors, their_copies):
            if tensor.device.type == 'cpu' and not is_small(copy):
                self._spare[_layout_of(copy)].append(copy)

    def free(self) -> None:
        self._spare.clear()

    def _copy(self, tensor: Tensor) -> Tensor:
        spare = self._spare.get(_layout_of(tensor))
        return spare.pop().copy_(tensor) if spare else tensor.clone()


def _layout_of(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.shape
