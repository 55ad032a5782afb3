"""Attempts of a model that `fully_shard` (FSDP2) has sharded. docs/distributed.md explains them.

FSDP makes all its collectives from Python, so the ranks vote before each, and all end a failed
attempt at the same one. Every rank then resets FSDP, wherever its own pass had come to.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed import fsdp_private as fsdp
from mmoom.distributed import private
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import Peers, Replicas
from mmoom.distributed.voting import END, VotingReplicas
from mmoom.errors import TrainingStopped
from mmoom.utils.patching import patched
from mmoom.utils.text import listed


def refuse_unknown_fsdp(model: nn.Module) -> None:
    """Also for a sharded model beside this one, which its step may call."""
    modules = [*filter(fsdp.is_sharded_module, model.modules()), *fsdp.modules_in_process()]
    if modules and (missing := fsdp.missing_names(modules)):
        raise TrainingStopped(
            f"mmoom can't guard fully_shard (FSDP2) on torch {torch.__version__}, whose private "
            f'names differ: {listed(missing, most=3)}. It is tested with torch 2.13.'
        )


def sharded_replicas(model: nn.Module, peers: Peers) -> Replicas:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise TrainingStopped(
            "mmoom can't guard a model that has both DistributedDataParallel and fully_shard. To "
            'replicate the shards, give fully_shard a mesh of two dimensions (HSDP).'
        )
    for group in fsdp.groups_of(fsdp.states_in(model)):
        if fsdp.has_tensor_parallelism(group):
            raise TrainingStopped(
                "mmoom can't guard tensor or expert parallelism: some parameters were DTensors "
                'before fully_shard.'
            )
        if (ranks := fsdp.ranks_of(group)) != peers.size:
            raise TrainingStopped(
                f"mmoom can't guard pipeline parallelism, or any other mesh that leaves processes "
                f"out: fully_shard's mesh has {ranks} of the {peers.size}."
            )
    return VotingShards(model, peers) if isinstance(peers, GroupPeers) else Shards(model)


class Shards(Replicas):
    """For one process, which has no votes."""

    def __init__(self, model: nn.Module) -> None:
        self._own = fsdp.states_in(model)
        groups = fsdp.groups_of(self._own)
        fsdp.reshard(groups)  # a validation leaves the root's parameters gathered
        self.unreduced = fsdp.unreduced_of(groups)
        self._partial_sums = fsdp.PartialSums.of(groups)

    @contextmanager
    def attempt(self, reduces: bool) -> Iterator[None]:
        with self._partial_sums.watched():
            yield

    def after_passes(self) -> None:
        super().after_passes()
        fsdp.wait_for_device(filter(fsdp.may_be_reducing, self._own))

    def reduce_kept_gradients(self) -> None:
        fsdp.reshard(fsdp.groups_of(self._own))  # the update outdates what was gathered
        if self.peers.highest(any(place.grad is not None for place in self.unreduced))[0]:
            fsdp.reduce_without_backward(self._own, self._partial_sums)


class VotingShards(Shards, VotingReplicas):
    def __init__(self, model: nn.Module, peers: GroupPeers) -> None:
        Shards.__init__(self, model)
        VotingReplicas.__init__(self, peers, dist.group.WORLD)

    @contextmanager
    def attempt(self, reduces: bool) -> Iterator[None]:
        self._open(reduces)
        with super().attempt(reduces), ExitStack() as stack:
            self._vote_before_collectives(stack)
            stack.enter_context(patched(DistributedDataParallel, 'forward', self._ddp_forward()))
            yield

    def settle(self, status: int) -> int:
        self._is_open = False
        return self._peers_status or self._agree(status, END)

    def _after_a_vote(self, name: str) -> Callable[..., Any]:
        """No vote covers a later collective: a failed rank would have to send zeros for weights."""
        method = getattr(dist.ProcessGroup, name)

        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_open or group is self.peers.group or group.size() == 1:
                return method(group, *args, **kwargs)
            # Ranks that left out different parameters would add up unrelated gradients.
            is_alike = name in private.OF_ONE_TENSOR and group.size() == self.peers.size
            self._vote(f'{name} of {args[1].numel()} values' if is_alike and args[1:] else name)
            try:
                return method(group, *args, **kwargs)
            except RuntimeError as error:  # the others are inside it, and can't hear a vote
                self.peers.give_up(f'Rank {self.peers.rank} failed inside {name}: {error}')
                raise

        return call

    def _ddp_forward(self) -> Callable[..., Any]:
        forward = DistributedDataParallel.forward

        def call(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            if self._is_open and torch.is_grad_enabled():
                raise TrainingStopped(
                    f"mmoom can't guard a DistributedDataParallel ({type(ddp.module).__name__}) "
                    "in a sharded model's step. Shard it too, or call it under torch.no_grad()."
                )
            self._before_collective("another model's forward")
            return forward(ddp, *args, **kwargs)

        return call
