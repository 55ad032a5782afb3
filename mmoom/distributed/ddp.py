"""Attempts under DistributedDataParallel. docs/distributed.md has the argument for their safety.

No rank may enter a collective that another will miss. So the ranks vote before the collectives
that the model makes. A rank that fails still completes, with zeros, those that a vote has covered
and DDP's own all-reduces. One step's all-reduces of the gradients are called a round.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, ContextManager, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed import private
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import Replicas
from mmoom.distributed.reducer import Reducer
from mmoom.distributed.voting import END, VotingReplicas
from mmoom.errors import TrainingStopped
from mmoom.utils.patching import patched
from mmoom.utils.trees import map_tensors

# DDP broadcasts its bucket layout in the forward after its first round, or a static graph's second.
_ROUNDS_WITH_BROADCASTS = 3
# With fewer collectives in a step, watching DDP's buckets costs more than the votes that it saves.
_WORTH_PROMISING = 4
# There, find_unused_parameters doesn't average what only an earlier part of a split has used.
_KNOWS_ONLY_THE_LAST_PASS = torch.__version__ < '2.2'


def is_ddp(model: nn.Module) -> bool:
    """mmengine has a subclass that only holds a model whose parts are wrapped."""
    return isinstance(model, DistributedDataParallel) and hasattr(model, 'reducer')


def ddp_replicas(model: Any, peers: GroupPeers) -> Replicas:
    if not is_ddp(model):
        raise TrainingStopped(
            f'With several processes mmoom needs the model in one DistributedDataParallel, not in '
            f'{type(model).__name__}.'
        )
    refuse_unguardable(model, peers)
    return DDPReplicas(model, peers)


def refuse_unguardable(model: DistributedDataParallel, peers: GroupPeers) -> None:
    if hook := private.communication_hook(model):
        raise TrainingStopped(f"mmoom can't roll back DDP's communication hook ({hook}).")
    if private.skips_unused_buckets(model):
        raise TrainingStopped(
            "mmoom can't guard DDP with skip_all_reduce_unused_params=True: a rank that failed "
            "can't know which buckets the others send. Leave that option out."
        )
    if dist.get_world_size(model.process_group) != peers.size:
        raise TrainingStopped('mmoom needs DistributedDataParallel to span all the processes.')


class DDPReplicas(VotingReplicas):
    def __init__(self, ddp: DistributedDataParallel, peers: GroupPeers) -> None:
        super().__init__(peers, ddp.process_group)
        self._ddp = ddp
        self._reducer = Reducer(ddp)
        # A static graph's first round can't be completed with zeros, nor be repeated. If it is
        # interrupted, or any first round is stuck, mmoom averages the gradients from then on.
        self._bypasses_ddp = False
        self._is_alone = self._made_a_round = self._graph_was_learnt = False
        self._watches_buckets: bool | None = None
        self._begin(reduces=False)

    @contextmanager
    def attempt(self, reduces: bool) -> Iterator[None]:
        if private.is_joined(self._ddp):
            raise TrainingStopped(
                "mmoom can't guard DistributedDataParallel under join(), since every rank must "
                'vote in every step. Give all ranks as many batches, as DistributedSampler does.'
            )
        self._begin(reduces)
        self._watch_buckets_when_useful()
        with ExitStack() as stack:
            self._vote_before_collectives(stack)
            forward = functools.partial(self._forward, self._ddp.forward)
            stack.enter_context(patched(DistributedDataParallel, 'forward', self._other_forward()))
            stack.enter_context(patched(self._ddp, 'forward', forward))
            yield

    def alone(self) -> ContextManager[None]:
        self._bypasses_ddp |= self._is_learning_graph()  # it would count this pass's gradients
        if self._reduces and self._reducer.finds_unused:
            self._bypasses_ddp |= _KNOWS_ONLY_THE_LAST_PASS
        return patched(self, '_is_alone', True)

    def before_backward(self, loss: Tensor) -> None:
        if self._reduces and loss.requires_grad and not self._is_alone:
            loss.register_hook(lambda _: private.after_backward(self._before_waiting_for_buckets))

    def require_whole_backward(self) -> None:
        if self._others_expect_a_round() and (names := self._reducer.left_out()):
            raise RuntimeError(
                f'{len(names)} parameters, such as {names[0]}, got no gradient on rank '
                f'{self.peers.rank}, so DDP would wait for them. Set find_unused_parameters=True.'
            )

    def settle(self, status: int) -> int:
        self._is_open = False
        owes_a_round = self._others_expect_a_round()
        if worst := self._peers_status:
            self._catch_up()
        elif status and (owes_a_round or self._schedule.promised):
            worst = self._vote_while_catching_up(status)
        elif not (worst := self._agree(status, END)):
            self._schedule.note_healthy_end()
        self._made_a_round |= owes_a_round
        if worst and self.peers.highest(self._reducer.is_stuck)[0]:
            self._bypasses_ddp = not self._reducer.end_stuck_round()
        if self._is_learning_graph():
            self._made_a_round = self._reduces and self._graph_was_learnt
            self._bypasses_ddp = bool(worst) and not self._made_a_round
        if self._made_a_round:
            self._reducer.note_round()
        self._reducer.reset()
        return worst

    def approve(self) -> None:
        if self._bypasses_ddp and self._reduces:
            self._reducer.average_without_ddp()

    @contextmanager
    def rolling_back(self) -> Iterator[None]:
        finds_unused = self._reducer.finds_unused
        if finds_unused and not self._made_a_round:  # only a round clears DDP's record of use
            self._reducer.run_round()
        with super().rolling_back():
            yield
        self._ddp.require_forward_param_sync = self._would_sync_buffers
        if finds_unused:
            self._reducer.mark_kept_as_used()

    def reduce_kept_gradients(self) -> None:
        self._bypasses_ddp |= self._is_learning_graph()
        if self._bypasses_ddp:
            self._reducer.average_without_ddp()
        else:
            self._reducer.run_round(only_kept=True)
            self._reducer.note_round()

    def close(self) -> None:
        self._reducer.close()

    def _begin(self, reduces: bool) -> None:
        ddp = self._ddp
        self._reduces = reduces
        self._open(reduces)
        self._has_entered = self._made_a_round = self._graph_was_learnt = False
        self._would_sync_buffers = ddp.require_forward_param_sync
        may_rebuild = self._reducer.rounds < _ROUNDS_WITH_BROADCASTS
        # These collectives are made in C++, where no vote can come between.
        self._votes_on_entry = may_rebuild or bool(ddp.broadcast_buffers)
        self._reducer.reset()

    def _watch_buckets_when_useful(self) -> None:
        """A promise is safe only if no bucket can come between its collectives unseen."""
        is_final = self._reducer.rounds >= _ROUNDS_WITH_BROADCASTS
        is_useful = self._schedule.expected >= _WORTH_PROMISING
        if self._watches_buckets is None and is_final and is_useful:
            failed = False
            try:
                self._reducer.watch_buckets(self._before_bucket)
            except Exception:  # such as no memory. A vote before each collective is only slower.
                failed = True
            self._watches_buckets = not self.peers.highest(failed)[0]

    def _may_promise(self) -> bool:
        return bool(self._watches_buckets)

    def _before_bucket(self) -> None:
        if self._is_open and self._watches_buckets:
            if self._schedule.promised:
                self._vote("one of DDP's buckets")
            self._schedule.note_break()

    def _before_waiting_for_buckets(self) -> None:
        """DDP's wait can't be interrupted, so first make sure that no rank is waiting elsewhere."""
        is_in_round = self._is_open and self._has_entered and self._others_expect_a_round()
        if is_in_round and self._reducer.is_fed():
            self._peers_status = self._peers_status or self._agree(0, 'the end of backward')
            if not self._peers_status:  # another forward would begin another round
                self._has_entered, self._made_a_round, self._votes_on_entry = False, True, True

    def _is_learning_graph(self) -> bool:
        return self._ddp.static_graph and not self._reducer.rounds and not self._bypasses_ddp

    def _others_expect_a_round(self) -> bool:
        if not self._reduces or self._bypasses_ddp or self._is_learning_graph():
            return False
        return self._has_entered or not self._votes_on_entry

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ddp = self._ddp
        if not self._is_open:
            return forward(*args, **kwargs)
        if not self._is_alone and self._votes_on_entry:
            self._before_collective("the model's forward")
        if self._is_learning_graph() and self._graph_was_learnt:  # by this step's first backward
            self._reducer.note_round()
            self._made_a_round = True
        if self._is_alone or self._bypasses_ddp:
            if not self._is_alone and ddp.will_sync_module_buffers():
                private.broadcast_buffers(ddp)
            if ddp.device_ids:
                args, kwargs = map_tensors(lambda tensor: tensor.to(ddp.device), (args, kwargs))
            return ddp.module(*args, **kwargs)

        self._has_entered = True
        outputs = forward(*args, **kwargs)
        tensors = private.output_tensors(outputs)
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:  # or DDP ignores this pass
            self._reducer.reset(tensors)
        if self._reduces and self._is_learning_graph():
            self._vote_before_delayed_round(tensors)
        return outputs

    def _vote_before_delayed_round(self, outputs: list[Any]) -> None:
        """A static graph's first round comes after backward, from a callback queued after ours."""

        def vote_once() -> None:
            if not self._graph_was_learnt:
                self._vote('the end of backward')
                self._graph_was_learnt = True

        for output in outputs:
            output.register_hook(lambda _: private.after_backward(vote_once))

    def _other_forward(self) -> Callable[..., Any]:
        forward = DistributedDataParallel.forward

        def call(other: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            if self._is_open and other is not self._ddp:
                if torch.is_grad_enabled():
                    raise TrainingStopped(
                        f"mmoom can't guard a second DistributedDataParallel in one step "
                        f'({type(other.module).__name__}). Wrap both models in one.'
                    )
                self._before_collective("another model's forward")
            return forward(other, *args, **kwargs)

        return call

    def _catch_up(self) -> None:
        """Join what the other ranks may have entered. Promised collectives precede any bucket."""
        super()._catch_up()
        if self._others_expect_a_round():
            self._reducer.finish_round()
