"""Attempts whose model has a DistributedDataParallel for each part, or makes several updates.

Their passes can come in any order, so a rank that failed can't know which all-reduces the others
are in. So DDP takes no part in the passes. After each backward the ranks vote, and only then does
each DDP average the gradients that it would have averaged, in its own buckets.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, ContextManager, Iterator, Mapping

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed import private
from mmoom.distributed.ddp import is_ddp, refuse_unguardable
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import Peers, Replicas
from mmoom.distributed.reducer import Reducer
from mmoom.distributed.voting import END, VotingReplicas
from mmoom.errors import TrainingStopped
from mmoom.utils.patching import patched
from mmoom.utils.trees import map_tensors

_CARRIED = ('require_forward_param_sync', 'mmoom_is_armed')


def is_separate(model: nn.Module) -> bool:
    return isinstance(model, DistributedDataParallel) and not is_ddp(model)


def ddps_in(model: nn.Module) -> dict[str, Any]:
    named = model.named_modules()
    return {name.partition('.')[2]: module for name, module in named if is_ddp(module)}


def separate_replicas(model: nn.Module, peers: Peers) -> Replicas:
    """A process that is alone needs them too: a failed backward leaves DDP in mid-round."""
    if not (ddps := ddps_in(model)):
        raise TrainingStopped(f'{type(model).__name__} has no part with trainable parameters.')
    voters = peers if isinstance(peers, GroupPeers) else GroupPeers()
    for ddp in ddps.values():
        refuse_unguardable(ddp, voters)
    return SeparateReplicas(ddps, voters)


def state_of(ddp: DistributedDataParallel) -> dict[str, bool]:
    """What it carries from one step to the next. Only a guarded run knows if it is armed."""
    return {name: vars(ddp)[name] for name in _CARRIED if name in vars(ddp)}


def load_state(ddp: DistributedDataParallel, state: Mapping[str, bool]) -> bool:
    """Return whether that was all."""
    known = state.keys() & state_of(ddp).keys()
    vars(ddp).update({name: state[name] for name in known})
    return len(known) == len(_CARRIED)


class _Part:
    """One DDP. As in DDP itself, a forward arms it, and it stays armed until it gets gradients."""

    def __init__(self, name: str, ddp: Any) -> None:
        self.name, self.ddp, self.reducer = name or type(ddp.module).__name__, ddp, Reducer(ddp)
        self.ddp.mmoom_is_armed = False
        self.arrived: dict[int, None] = {}  # since it was armed, in order
        self.has_new_layout = False

    def arm(self, rank: int) -> None:
        if self.arrived:
            raise RuntimeError(
                f'Some parameters of {self.name} got no gradient on rank {rank}, so DDP would wait '
                'for them. Set find_unused_parameters=True.'
            )
        self.ddp.mmoom_is_armed = True

    def is_ready(self) -> bool:
        """Call it after a backward. Would DDP have averaged its gradients by now?"""
        arrived = self.reducer.take_arrivals()
        if not (self.ddp.mmoom_is_armed and arrived):
            return False
        self.arrived.update(dict.fromkeys(arrived))
        takes_any = self.ddp.find_unused_parameters or self.ddp.static_graph
        return takes_any or len(self.arrived) == self.reducer.size

    def average(self) -> None:
        self.reducer.average_in_order(list(self.arrived))
        self.has_new_layout = not self.reducer.rounds
        self.reducer.rounds += 1
        self.ddp.mmoom_is_armed, self.arrived = False, {}

    def rebuild_buckets(self) -> None:
        private.rebuild_buckets(self.ddp)
        self.has_new_layout = False


class SeparateReplicas(VotingReplicas):
    def __init__(self, ddps: Mapping[str, DistributedDataParallel], peers: GroupPeers) -> None:
        self._parts = [_Part(name, ddp) for name, ddp in ddps.items()]
        super().__init__(peers, self._parts[0].ddp.process_group)
        self._is_open = self._is_alone = self._is_in_backward = False
        self._before: list[tuple[dict[str, bool], dict[int, None]]] = []

    @contextmanager
    def attempt(self, reduces: bool) -> Iterator[None]:
        self._open(reduces)
        self._before = [(state_of(part.ddp), dict(part.arrived)) for part in self._parts]
        with ExitStack() as stack:
            self._vote_before_collectives(stack)
            stack.enter_context(patched(DistributedDataParallel, 'forward', self._other_forward()))
            for part in self._parts:
                forward = functools.partial(self._forward, part)
                stack.enter_context(patched(part.ddp, 'forward', forward))
            backward = functools.partial(self._backward, torch.autograd.backward)
            stack.enter_context(patched(torch.autograd, 'backward', backward))
            yield

    def alone(self) -> ContextManager[None]:
        return patched(self, '_is_alone', True)

    def settle(self, status: int) -> int:
        self._is_open = False
        return self._peers_status or self._agree(status, END)

    @contextmanager
    def rolling_back(self) -> Iterator[None]:
        for part in self._parts:
            part.reducer.forget_use()
        with super().rolling_back():
            yield
        for part, (state, arrived) in zip(self._parts, self._before):
            load_state(part.ddp, state)
            part.arrived = dict(arrived)

    def reduce_kept_gradients(self) -> None:
        for part in self._parts:
            part.reducer.average_without_ddp()

    def close(self) -> None:
        for part in self._parts:
            part.reducer.close()
            vars(part.ddp).pop('mmoom_is_armed', None)

    def _forward(self, part: _Part, *args: Any, **kwargs: Any) -> Any:
        ddp = part.ddp
        if not self._is_alone:
            # With bucket views, the moment at which the buckets change affects the rounding.
            if part.has_new_layout and torch.is_grad_enabled():
                self._together(f'lay out the buckets of {part.name}', part.rebuild_buckets)
            if ddp.will_sync_module_buffers():
                self._before_collective(f"{part.name}'s forward")
                private.broadcast_buffers(ddp)
            syncs = torch.is_grad_enabled() and ddp.require_backward_grad_sync
            ddp.require_forward_param_sync = syncs
            if syncs:
                part.arm(self.peers.rank)
        if ddp.device_ids:
            args, kwargs = map_tensors(lambda tensor: tensor.to(ddp.device), (args, kwargs))
        return ddp.module(*args, **kwargs)

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Activation checkpointing and the averaging both run a backward inside this one."""
        if self._is_in_backward or self._is_alone or not self._is_open:
            backward(*args, **kwargs)
            return
        with patched(self, '_is_in_backward', True):
            for part in self._parts:
                part.reducer.take_arrivals()  # those of a backward that failed, or was alone
            backward(*args, **kwargs)
            for part in [one for one in self._parts if one.is_ready()]:
                self._together(f'average the gradients of {part.name}', part.average)

    def _together(self, task: str, do: Callable[[], None]) -> None:
        """DDP makes its collectives in C++, where no vote can come between."""
        self._before_collective(task)
        try:
            with patched(self, '_is_open', False):
                do()
        except Exception as error:
            raise self.peers.give_up(f"Rank {self.peers.rank} couldn't {task}: {error}") from error

    def _other_forward(self) -> Callable[..., Any]:
        forward = DistributedDataParallel.forward

        def call(other: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            if self._is_open and torch.is_grad_enabled():
                raise TrainingStopped(
                    f"mmoom can't guard a DistributedDataParallel ({type(other.module).__name__}) "
                    'that is no part of the model. Make it one.'
                )
            self._before_collective("another model's forward")
            return forward(other, *args, **kwargs)

        return call
