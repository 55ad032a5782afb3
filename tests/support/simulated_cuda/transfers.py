"""Pinned memory, and slow copies, whose values reach it only when someone has waited for them."""

from __future__ import annotations

from collections import Counter
from contextlib import contextmanager
from typing import Iterator, NamedTuple

from torch import Tensor

from tests.support.simulated_cuda.streams import Stream, Timeline, synchronize, timeline


class HostAllocator:
    """torch's pinned memory: a block serves one power of two, and is never returned."""

    def __init__(self) -> None:
        self.total = 0
        self.idle: Counter[int] = Counter()

    def note(self, pinned: Tensor) -> None:
        storage = pinned.untyped_storage()
        if not hasattr(storage, 'block'):
            size = 1 << (storage.nbytes() - 1).bit_length()
            if self.idle[size]:
                self.idle[size] -= 1
            else:
                self.total += size
            storage.block = _PinnedBlock(self.idle, size)  # torch keeps it with the storage


class _PinnedBlock:
    def __init__(self, idle: Counter[int], size: int) -> None:
        self._idle, self._size = idle, size

    def __del__(self) -> None:
        self._idle[self._size] += 1


class _Transfer(NamedTuple):
    target: Tensor
    values: Tensor
    end: tuple[int, float]  # a stream's number, and a time


host_allocator = HostAllocator()
_under_way: list[_Transfer] = []


@contextmanager
def slow_copies() -> Iterator[Timeline]:
    """Inside, pinned memory that is read too early holds garbage. A race fails on leaving."""
    synchronize()
    timeline.copying = timeline.stalled = 0.0
    timeline.races, timeline.after_host_waits = [], _deliver_to_the_host
    try:
        yield timeline
    finally:
        synchronize()
        races, timeline.races, timeline.after_host_waits = timeline.races, None, None
    assert not races, f'{len(races)} races: {"; ".join(dict.fromkeys(races))}'


def send(target: Tensor, stream: Stream) -> None:
    """`target` is pinned, and has just been written by a copy that doesn't block."""
    host_allocator.note(target)
    if timeline.races is None:
        return
    end = stream.cuda_stream, stream.progress.time
    _under_way.append(_Transfer(target.data, target.data.clone(), end))
    target.data.fill_(float('nan') if target.is_floating_point() else 127)


def deliver_for(tensor: Tensor, stream: Stream) -> None:
    """Work on `stream` sees the copies into this host tensor that it is ordered after."""
    address = tensor.untyped_storage().data_ptr()
    _deliver(
        [
            one.target.untyped_storage().data_ptr() == address and stream.is_after(*one.end)
            for one in _under_way
        ]
    )


def _deliver_to_the_host() -> None:
    _deliver([timeline.host.is_after(*one.end) for one in _under_way])


def _deliver(are_due: list[bool]) -> None:
    transfers = list(zip(_under_way, are_due))
    _under_way[:] = [one for one, is_due in transfers if not is_due]
    for one, is_due in transfers:
        if is_due:
            one.target.copy_(one.values)
