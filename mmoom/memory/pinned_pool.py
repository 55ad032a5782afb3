"""Pinned memory that serves tensors of any size, so that other batch sizes can reuse it."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor

ALIGNMENT = 512  # bytes


class _Lease:
    """A slab in use. It goes back to the pool with the last piece that was cut from it."""

    def __init__(self, slab: Tensor, unused: list[Tensor]) -> None:
        self.slab, self._unused = slab, unused
        self.rest = slab.numel()

    def __del__(self) -> None:
        self._unused.append(self.slab)


class Piece(NamedTuple):
    """`memory` is for the bytes from `start` on."""

    start: int
    memory: Tensor
    lease: _Lease

    def part_of(self, data: Tensor) -> Tensor:
        return data[self.start : self.start + self.memory.numel()]


class PinnedPool:
    """A piece is reused as soon as it is dropped, so all copies must be on one stream."""

    def __init__(self) -> None:
        self.size = 0
        self._unused: list[Tensor] = []
        self._last: weakref.ref[_Lease] | None = None

    def add(self, slab: Tensor) -> None:
        """A vector of bytes, whose length is a multiple of the alignment."""
        self.size += slab.numel()
        self._unused.append(slab)

    def missing(self, size: int) -> int:
        """The bytes to add, before `size` can be taken."""
        lease = self._open_lease()
        missing = _aligned(size) - (lease.rest if lease else 0)
        for slab in self._unused:
            if missing <= 0:
                break
            missing -= slab.numel()
        return max(0, missing)

    def take(self, size: int) -> list[Piece]:
        pieces, start, lease = [], 0, self._open_lease()
        while start < size:
            if lease is None or not lease.rest:
                lease = _Lease(self._unused.pop(), self._unused)
                self._last = weakref.ref(lease)
            length, offset = min(size - start, lease.rest), lease.slab.numel() - lease.rest
            pieces.append(Piece(start, lease.slab[offset : offset + length], lease))
            lease.rest -= _aligned(length)
            start += length
        return pieces

    def _open_lease(self) -> _Lease | None:
        return self._last() if self._last else None


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
