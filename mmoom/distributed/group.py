"""Peers that talk over a gloo group of their own.

It runs on the host, so a vote neither waits for the GPU nor queues behind NCCL's collectives.
"""

from __future__ import annotations

from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Iterator

import torch
import torch.distributed as dist

from mmoom.distributed.peers import Item, LostContact, Peers
from mmoom.errors import TrainingStopped
from mmoom.utils.torch_private import outside_modes

# torch's own default. Rank 0 may be saving or evaluating while the others wait.
DEFAULT_TIMEOUT = timedelta(minutes=30)
# All votes have one size, so that ranks that disagree on the order get an error, not a crash.
_BALLOT = 8


def partners(rank: int, size: int) -> list[tuple[int, int]]:
    """The ranks to send to and receive from in each round. Each round doubles what a rank knows.

    gloo's own all-reduce goes round a ring twice, which at 1,024 ranks is 2,046 hops, not 10.
    """
    distances = [1 << power for power in range((size - 1).bit_length())]
    return [((rank + distance) % size, (rank - distance) % size) for distance in distances]


class GroupPeers(Peers):
    def __init__(self, timeout: timedelta = DEFAULT_TIMEOUT) -> None:
        """Every rank must construct it at the same point."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group: Any = dist.new_group(backend='gloo', timeout=timeout)
        self._timeout = timeout
        self._failure: str | None = None

    def highest(self, *values: int) -> tuple[int, ...]:
        with self._talking():
            padded = [*values] + [0] * (_BALLOT - len(values))
            ballot = torch.tensor(padded, dtype=torch.int64, device='cpu')
            heard = torch.empty_like(ballot)
            for tag, (to, source) in enumerate(partners(self.rank, self.size)):
                receiving = self.group.recv([heard], source, tag)
                for work in (self.group.send([ballot], to, tag), receiving):
                    work.wait(self._timeout)
                torch.maximum(ballot, heard, out=ballot)
            return tuple(ballot.tolist()[: len(values)])

    def gather(self, item: Item) -> list[Item]:
        items: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(items, item, self.group)
        return items

    def collect(self, item: Item) -> list[Item]:
        items: list[Any] = [None] * self.size * (self.rank == 0)
        with self._talking():
            dist.gather_object(item, items or None, 0, self.group)
        return items

    def give_up(self, reason: str) -> TrainingStopped:
        """The ranks can't agree any more, so later votes fail at once instead of waiting."""
        self._failure = reason
        return TrainingStopped(reason)

    def require_contact(self) -> None:
        if self._failure is not None:
            raise TrainingStopped(self._failure)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        self.require_contact()
        try:
            with outside_modes():  # memory_limit must not refuse a ballot
                yield
        except RuntimeError as error:
            self._failure = (
                f'Rank {self.rank} lost contact with another rank, which has died or is stuck. '
                f"The cause is in that rank's output. ({error})"
            )
            raise LostContact(self._failure) from error


_SHARED: dict[tuple[Any, timedelta], GroupPeers] = {}


def current_peers(timeout: timedelta = DEFAULT_TIMEOUT) -> Peers:
    """One side group serves every hook and run for as long as the default group lives."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return Peers()
    key = (dist.group.WORLD, timeout)
    if key not in _SHARED:
        _SHARED.clear()
        _SHARED[key] = GroupPeers(timeout)
    return _SHARED[key]
