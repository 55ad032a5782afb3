"""The bookkeeping of CUDA's caching allocator: segments, best fit, splitting and the fraction."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Sequence

import torch

MIB = 2**20
_ALIGNMENT = 512


@dataclass(eq=False)
class Block:
    segment: list[Block]
    address: tuple[int, int]  # the segment's number, and the offset in it
    size: int
    pool: tuple[int, bool]  # its stream, and whether it is small
    is_used: bool = False


class CachingAllocator:
    """One card's memory, in bytes.

    total: the card. outside: what other processes and libraries hold of it.
    unit: 1 MiB on a real card. A smaller one shrinks the segments, to suit a narrowed model.
    fragments: without it only live bytes count, the best that expandable segments could do.
    flushes: how often it was full, waited for the device and gave its cache back.
    """

    def __init__(self, total: int) -> None:
        self.total, self.outside, self.fraction = total, 0, 1.0
        self.unit, self.fragments = MIB, True
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.failures = self.flushes = 0
        self._free: dict[tuple[int, bool], set[Block]] = defaultdict(set)
        self._released: list[Block] = []
        self._awaited: list[tuple[Block, Sequence[Any]]] = []
        self._segment_numbers = itertools.count()
        self._lock = threading.RLock()

    def allocate(self, size: int, stream: int = 0) -> Block:
        with self._lock:
            self.settle()
            size = _round_up(size, _ALIGNMENT)
            is_small = size <= self.unit
            pool = stream, is_small
            free = self._free[pool]
            fitting = [block for block in free if block.size >= size]
            block = min(fitting, key=_best_fit) if fitting else self._new_segment(size, pool)
            free.discard(block)
            if block.size - size >= (_ALIGNMENT if is_small else self.unit + 1):
                number, offset = block.address
                rest = Block(block.segment, (number, offset + size), block.size - size, pool)
                block.segment.insert(block.segment.index(block) + 1, rest)
                block.size = size
                free.add(rest)
            block.is_used = True
            self.allocated += block.size
            self.peak_allocated = max(self.peak_allocated, self.allocated)
            return block

    def release(self, block: Block, events: Sequence[Any] = ()) -> None:
        """A finaliser calls it, on any thread and at any line, so it only takes a note.

        After `record_stream`, the block is reused only when the other streams' `events` are over.
        """
        if events:
            self._awaited.append((block, events))
        else:
            self._released.append(block)

    def settle(self) -> None:
        """Take back the released blocks, and merge each with its free neighbours."""
        with self._lock:
            for _ in range(len(self._awaited)):
                block, events = self._awaited.pop(0)
                self.release(block, [event for event in events if not event.is_over])
            while self._released:
                block = self._released.pop()
                block.is_used = False
                self.allocated -= block.size
                segment, free = block.segment, self._free[block.pool]
                at = segment.index(block)
                if at + 1 < len(segment) and not segment[at + 1].is_used:
                    free.remove(segment[at + 1])
                    block.size += segment.pop(at + 1).size
                if at and not segment[at - 1].is_used:
                    segment[at - 1].size += segment.pop(at).size
                elif self.fragments:
                    free.add(block)
                else:
                    self.reserved -= block.size

    def empty_cache(self) -> None:
        """Only a segment with no live block can go back to the driver."""
        with self._lock:
            for event in [event for _, events in self._awaited for event in events]:
                event.synchronize()
            self.settle()
            for free in self._free.values():
                for block in [block for block in free if len(block.segment) == 1]:
                    free.remove(block)
                    self.reserved -= block.size

    def reset_peaks(self) -> None:
        self.settle()
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def driver_free(self) -> int:
        self.settle()  # without `fragments`, a released block goes straight back to the driver
        return self.total - self.outside - self.reserved

    def driver_allocate(self, size: int, message: str = 'CUDA error: out of memory') -> None:
        """A cudaMalloc by cuBLAS, NCCL or the kernel loader, which can't use torch's cache."""
        if size > self.driver_free():
            raise RuntimeError(message)
        self.outside += size

    def _new_segment(self, request: int, pool: tuple[int, bool]) -> Block:
        size = self._segment_size(request, pool[1]) if self.fragments else request
        # The fraction is checked only here, and never when the cache serves a request.
        if not self._has_room(size):
            self.flushes += 1
            self.empty_cache()
        if not self._has_room(size):
            self.failures += 1
            raise torch.OutOfMemoryError(self._failure(size))
        block = Block([], (next(self._segment_numbers), 0), size, pool)
        block.segment.append(block)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return block

    def _segment_size(self, request: int, is_small: bool) -> int:
        if is_small:
            return 2 * self.unit
        return 20 * self.unit if request < 10 * self.unit else _round_up(request, 2 * self.unit)

    def _has_room(self, size: int) -> bool:
        return size <= self.driver_free() and self.reserved + size <= self.fraction * self.total

    def _failure(self, size: int) -> str:
        allowed = f'{_mib(self.fraction * self.total)} allowed; ' if self.fraction < 1 else ''
        return (
            f'CUDA out of memory. Tried to allocate {_mib(size)}. GPU 0 has a total capacity of '
            f'{_mib(self.total)} of which {_mib(self.driver_free())} is free. {allowed}Of the '
            f'allocated memory {_mib(self.allocated)} is allocated by PyTorch, and '
            f'{_mib(self.reserved - self.allocated)} is reserved by PyTorch but unallocated.'
        )


def _best_fit(block: Block) -> tuple[int, tuple[int, int]]:
    return block.size, block.address


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _mib(size: float) -> str:
    return f'{size / MIB:.2f} MiB'
