"""The ranks vote before the model's collectives, so that none enters one that another will miss."""

from __future__ import annotations

import functools
import threading
import zlib
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any, Callable

import torch.distributed as dist

from mmoom.distributed import fsdp_private as fsdp
from mmoom.distributed import private
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import PeerFailed, Replicas
from mmoom.distributed.schedule import Schedule, small_collective
from mmoom.errors import TrainingStopped
from mmoom.utils.patching import patched

# A ballot holds a fault's status and its place among the collectives in one 64-bit number.
STATUSES = 2**16
_MOST_COLLECTIVES = 2**40
_SECONDS_TO_NOTICE_A_DEATH = 1
END = "the step's end"


class VotingReplicas(Replicas):
    """`group` is the model's process group that holds every rank."""

    def __init__(self, peers: GroupPeers, group: Any) -> None:
        self.peers: GroupPeers = peers
        self._group = group
        self._schedule = Schedule()
        self._functional = private.functional_collectives()

    def _open(self, reduces: bool) -> None:
        self._is_open = True
        self._peers_status = 0  # until a vote shows that another rank has failed
        self.was_misled = False
        self._schedule.begin(reduces)

    def _vote_before_collectives(self, stack: ExitStack) -> None:
        for name in private.COLLECTIVES:
            stack.enter_context(patched(dist.ProcessGroup, name, self._after_a_vote(name)))
        for name in private.POINT_TO_POINT:
            stack.enter_context(patched(dist.ProcessGroup, name, self._refused(name)))
        for operator in self._functional:
            vote = functools.partial(self._before_collective, str(operator))
            stack.enter_context(private.preceded_by(vote, operator))
        for kind in fsdp.own_transports(fsdp.groups_in_process()):
            stack.enter_context(patched(kind, '__call__', self._voting_transport(kind)))

    def _voting_transport(self, kind: Any) -> Callable[..., Any]:
        method = kind.__call__

        def call(*args: Any, **kwargs: Any) -> Any:
            self._before_collective(kind.__name__)
            return method(*args, **kwargs)

        return call

    def _after_a_vote(self, name: str) -> Callable[..., Any]:
        method, schedule = getattr(dist.ProcessGroup, name), self._schedule

        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_open or group is self.peers.group or group.size() == 1:
                return method(group, *args, **kwargs)
            is_everyones = group is self._group
            small = small_collective(name, args) if is_everyones else None
            if small is None:
                self._before_collective(name if is_everyones else 'a collective of some ranks')
                return method(group, *args, **kwargs)
            if self._peers_status or schedule.promised[:1] != [small]:
                self._vote(f'{name} of {small.size} x {small.dtype}')
                schedule.promise(small, with_following=self._may_promise())
            work = method(group, *args, **kwargs)
            schedule.note_made()
            return work

        return call

    def _before_collective(self, name: str) -> None:
        if self._is_open:
            self._vote(name)
            self._schedule.note_break()

    def _refused(self, name: str) -> Callable[..., Any]:
        method = getattr(dist.ProcessGroup, name)

        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_open and group is not self.peers.group:
                raise TrainingStopped(
                    f"mmoom can't guard a step that calls torch.distributed's {name}: a rank that "
                    'failed would leave its partner waiting. Use a collective, such as all_gather.'
                )
            return method(group, *args, **kwargs)

        return call

    def _may_promise(self) -> bool:
        """May one vote cover the small collectives that follow it?"""
        return False

    def _catch_up(self) -> None:
        """Join what the other ranks may have entered."""
        self._schedule.keep_promise(self._group)

    def _vote_while_catching_up(self, status: int) -> int:
        """Some ranks may be waiting for this one's vote, and others in a collective."""
        self.peers.require_contact()
        vote: Future[int] = Future()

        def cast() -> None:
            try:
                vote.set_result(self._cast_ballot(status, END))
            except Exception as error:
                vote.set_exception(error)

        # A daemon thread: if this rank's GPU has failed, only its exit releases the other ranks.
        threading.Thread(target=cast, daemon=True).start()
        try:
            self._catch_up()
        except Exception as error:
            if wait([vote], _SECONDS_TO_NOTICE_A_DEATH).done:
                vote.result()  # it raises if the cause is a rank that died
            raise self.peers.give_up(
                f"Rank {self.peers.rank} failed, and couldn't finish its collectives: {error}"
            ) from error
        return vote.result()

    def _vote(self, place: str) -> None:
        self._peers_status = self._peers_status or self._agree(0, place)
        if self._peers_status:
            self.was_misled = True  # torch 1.13 may turn this exception into a RuntimeError
            raise PeerFailed

    def _agree(self, status: int, place: str) -> int:
        # Ranks that went on as promised are waiting in a collective, where they can't vote.
        if self._schedule.promised:
            with patched(self, '_is_open', False):
                self._schedule.keep_promise(self._group)
        return self._cast_ballot(status, place)

    def _cast_ballot(self, status: int, place: str) -> int:
        """The worst status among the faults that came first. Later ones may be their effects."""
        made = self._schedule.made
        earliness, where = _MOST_COLLECTIVES - made, zlib.crc32(f'{place} {made}'.encode())
        first, highest, negated_lowest = self.peers.highest(
            status and earliness * STATUSES + status, where, -where
        )
        first_earliness, worst = divmod(first, STATUSES)
        self.was_misled = first_earliness > earliness
        if highest != -negated_lowest and not worst:
            places = dict.fromkeys(self.peers.gather(f'{place}, after {made} small collectives'))
            raise self.peers.give_up(
                'The ranks made different collective calls in one step, such as a reduce_mean '
                'inside a branch that only some of them took, or an all_reduce of a loss that only '
                f'some have. They had come to: {"; ".join(list(places)[:4])}.'
            )
        return worst
