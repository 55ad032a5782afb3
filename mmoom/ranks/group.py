"""Peers that talk over a gloo group of their own.

It runs on the host, so a vote neither waits for the GPU nor queues behind NCCL's collectives.
"""

from __future__ import annotations

from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist

from mmoom.errors import TrainingStopped
from mmoom.ranks.peers import Item, Peers
from mmoom.torch_private import outside_modes

# torch's own default. Rank 0 may be saving or evaluating while the others wait.
DEFAULT_TIMEOUT = timedelta(minutes=30)
# One width for all votes, so that ranks which are out of step get an error and not a crash.
_BALLOT = 8


class GroupPeers(Peers):
    def __init__(self, timeout: timedelta = DEFAULT_TIMEOUT) -> None:
        """Every rank must construct it at the same point."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend='gloo', timeout=timeout)
        self._failure: str | None = None

    def highest(self, *values: int) -> tuple[int, ...]:
        return self.post(*values)()

    def post(self, *values: int) -> Callable[[], tuple[int, ...]]:
        """Send this rank's side of `highest` now. The result waits for the others'."""
        with self._talking():
            ballot = torch.tensor([*values] + [0] * (_BALLOT - len(values)), dtype=torch.int64)
            work = dist.all_reduce(ballot, dist.ReduceOp.MAX, self.group, async_op=True)

        def result() -> tuple[int, ...]:
            with self._talking():
                work.wait()
                return tuple(ballot.tolist()[: len(values)])

        return result

    def gather(self, item: Item) -> list[Item]:
        items: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(items, item, self.group)
        return items

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self._failure is None:
            try:
                with outside_modes():  # memory_limit must not refuse a ballot
                    yield
                return
            except RuntimeError as error:
                self._failure = str(error)  # so that nothing waits a second time
        raise TrainingStopped(
            f'Rank {self.rank} lost contact with another rank, which has died or is stuck. '
            f"The cause is in that rank's output. ({self._failure})"
        )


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
