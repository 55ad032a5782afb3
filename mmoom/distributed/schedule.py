"""Let one vote cover a run of small collectives, such as those of a model's SyncBN layers.

At a vote that finds no fault, all ranks promise to make the collectives that came next in the
last healthy attempt. A rank that then fails keeps its promise with zeros, so the others don't
have to ask again. A rank that is about to do something else keeps it too, and then votes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mmoom.distributed.private import GATHERS_INTO_ONE_TENSOR

# A failed rank must find room for the zeros. Beside a larger collective, a vote costs little.
_MOST_VALUES = 2**16


class Collective(NamedTuple):
    """A call of a ProcessGroup's method."""

    method: str
    size: int
    dtype: torch.dtype
    device: torch.device

    def join_with_zeros(self, group: Any) -> None:
        zeros = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        if self.method == 'allreduce':
            work = group.allreduce([zeros])
        elif self.method == 'allgather':
            work = group.allgather([[zeros.clone() for _ in range(group.size())]], [zeros])
        else:
            work = getattr(group, self.method)(zeros.repeat(group.size()), zeros)
        work.wait()


def small_collective(method: str, args: Sequence[Any]) -> Collective | None:
    """Only sums and gathers of floats count. A zero there won't be used as a size or an index."""
    tensors: Any = None
    if method == 'allreduce' and len(args) == 2 and isinstance(args[1], dist.AllreduceOptions):
        tensors = args[0] if args[1].reduceOp == dist.ReduceOp.SUM else None
    elif method == 'allgather' and len(args) > 1 and isinstance(args[1], list):
        tensors = args[1] if len({output.numel() for output in args[0][0]}) == 1 else None
    elif method in GATHERS_INTO_ONE_TENSOR:
        tensors = args[1:2]
    if not isinstance(tensors, (list, tuple)) or len(tensors) != 1:
        return None
    tensor: Tensor = tensors[0]
    if tensor.is_sparse or not tensor.is_floating_point() or tensor.numel() > _MOST_VALUES:
        return None
    return Collective(method, tensor.numel(), tensor.dtype, tensor.device)


@dataclass
class _Record:
    """One attempt's small collectives, and the places among them where something else came."""

    collectives: list[Collective] = field(default_factory=list)
    breaks: list[int] = field(default_factory=list)


class Schedule:
    """Collectives match across the ranks, so every rank's schedule says the same."""

    def __init__(self) -> None:
        # By whether the attempt averages gradients, since DDP's buckets then come in between.
        self._last_healthy = {False: _Record(), True: _Record()}
        self.begin(reduces=False)

    @property
    def made(self) -> int:
        """How many this rank has made in this attempt."""
        return len(self._record.collectives)

    @property
    def expected(self) -> int:
        return len(self._last_healthy[self._reduces].collectives)

    def begin(self, reduces: bool) -> None:
        self._reduces, self._record = reduces, _Record()
        self.promised: list[Collective] = []

    def promise(self, collective: Collective, with_following: bool) -> None:
        """Call it after a vote that found no fault, in place of any earlier promise."""
        last, start = self._last_healthy[self._reduces], self.made
        end = next((place for place in last.breaks if place > start), len(last.collectives))
        run = last.collectives[start:end] if with_following else []
        self.promised = run if run[:1] == [collective] else [collective]

    def note_made(self) -> None:
        self._record.collectives.append(self.promised.pop(0))

    def note_break(self) -> None:
        self._record.breaks.append(self.made)

    def keep_promise(self, group: Any) -> None:
        while self.promised:
            self.promised.pop(0).join_with_zeros(group)

    def note_healthy_end(self) -> None:
        self._last_healthy[self._reduces] = self._record
