"""Follow DDP's round of gradient all-reduces, and finish it on a rank whose backward failed."""

from __future__ import annotations

import functools
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import Callable, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed.private import (
    after_backward,
    arm_reducer,
    parameters_by_bucket,
    rebuild_buckets,
)
from mmoom.utils.autograd import nodes_behind
from mmoom.utils.tensors import group_by_kind
from mmoom.utils.torch_private import flatten


class BucketCountdown:
    """DDP sends its buckets in order, each as soon as all its parameters have their gradients.

    `bucket_of` has each parameter's bucket. `before_sending` is called during backward.
    """

    def __init__(self, bucket_of: Sequence[int], before_sending: Callable[[], None]) -> None:
        self._bucket_of = bucket_of
        self._before_sending = before_sending
        self._missing: list[int] = []
        self._sent = 0

    def start(self, gradients: Mapping[int, int]) -> None:
        """Take how many gradients each parameter will get. With none, no bucket will be sent."""
        self._missing, self._sent = [0] * (max(self._bucket_of) + 1) if gradients else [], 0
        for parameter, count in gradients.items():
            self._missing[self._bucket_of[parameter]] += count

    def before_gradient(self, parameter: int, _: object) -> None:
        missing, already_sent = self._missing, self._sent
        if not missing:
            return
        missing[self._bucket_of[parameter]] -= 1
        while self._sent < len(missing) and missing[self._sent] <= 0:
            self._sent += 1
        if self._sent > already_sent:
            self._before_sending()


class Reducer:
    """DDP sends a bucket once each of its parameters has had a gradient. This feeds it zeros.

    So DDP itself issues the collectives, in its own order, and is left as after any backward.
    Parameters are known by their index.

    DDP ends a round in a callback after backward, which a failed backward drops. If all buckets
    were sent by then, no gradient is left to bring the callback back, and the round `is_stuck`.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.rounds = 0
        self.finds_unused = ddp.find_unused_parameters and not ddp.static_graph
        self._ddp = ddp
        self._parameters = [
            parameter
            for name, parameter in ddp.module.named_parameters()
            if parameter.requires_grad and name not in ddp.parameters_to_ignore
        ]
        self.size = len(self._parameters)
        self._sparse = {  # by DDP's own rule
            module.weight
            for module in ddp.module.modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        self.is_stuck = self._is_in_backward = False
        self._each_round = Counter(range(len(self._parameters)))
        self._arrived: list[int] = []
        self._outputs: list[Tensor] | None = None
        self._hooks = ExitStack()
        self._countdown: BucketCountdown | None = None
        with torch.enable_grad():
            self._nodes = [nodes_behind([p.view_as(p)])[-1] for p in self._parameters]
        for index, node in enumerate(self._nodes):
            self._hooks.enter_context(node.register_hook(functools.partial(self._arrive, index)))

    def close(self) -> None:
        self._hooks.close()

    def watch_buckets(self, before_sending: Callable[[], None]) -> None:
        """Call it once DDP's buckets have their final layout."""
        buckets = enumerate(parameters_by_bucket(self._ddp))
        bucket_of = {parameter: bucket for bucket, members in buckets for parameter in members}
        if len(bucket_of) != len(self._parameters):
            raise RuntimeError('DDP has frozen parameters, whose gradients would come unseen.')
        self._countdown = BucketCountdown([bucket_of[p] for p in self._parameters], before_sending)
        for index, node in enumerate(self._nodes):
            hook = functools.partial(self._countdown.before_gradient, index)
            self._hooks.enter_context(node.register_prehook(hook))

    def reset(self, outputs: list[Tensor] | None = None) -> None:
        """`outputs` are those of a DDP forward that has just armed the reducer."""
        self._outputs = outputs
        self._arrived.clear()
        self.is_stuck = self._is_in_backward = False
        if self._countdown is not None:
            self._countdown.start({} if outputs is None else self._expected_gradients(outputs))

    def note_round(self) -> None:
        if self._ddp.static_graph and not self.rounds:  # DDP has just learnt the same counts
            self._each_round = Counter(self._arrived)
        self.rounds += 1

    def left_out(self) -> list[str]:
        """The parameters without which DDP can't finish the round that its forward began."""
        if self._outputs is None or self.finds_unused:
            return []
        missing = {self._parameters[index] for index in self._each_round.keys() - self._arrived}
        named = self._ddp.module.named_parameters() if missing else ()
        return [name for name, parameter in named if parameter in missing]

    def is_fed(self) -> bool:
        """Has backward given DDP all the gradients that its round needs?"""
        return self._outputs is not None and bool(self._arrived) and not self.left_out()

    def finish_round(self) -> None:
        if self._outputs is None or not self._arrived:
            self.run_round()
        else:
            missing = self._expected_gradients(self._outputs) - Counter(self._arrived)
            self.is_stuck = self._is_in_backward and not missing
            self._feed(missing)

    def end_stuck_round(self) -> bool:
        """All ranks make one more, whose end is that of both. Return whether DDP can go on.

        It can't if it was noting the order of the gradients, since it now has each of them twice.
        """
        dist.barrier(self._ddp.process_group)  # the stuck round may still be using the buckets
        self.run_round(rebuilds=False)
        return self.finds_unused or self.rounds > self._ddp.static_graph

    def run_round(self, only_kept: bool = False, rebuilds: bool = True) -> None:
        """Average the gradients as they are. `only_kept` leaves missing ones missing."""
        counts = self._kept() if only_kept and self.finds_unused else self._each_round
        with torch.enable_grad():
            arm_reducer(self._ddp, [p.view_as(p) for p in self._trainable(counts)], rebuilds)
        self._feed(counts)

    def take_arrivals(self) -> list[int]:
        """The parameters that have got a gradient since the last call, in that order."""
        arrived = list(self._arrived)
        self.reset()
        return arrived

    def average_in_order(self, order: Sequence[int]) -> None:
        """Make the round of a backward that DDP has missed, with the buckets that it would use."""
        if self._ddp.static_graph:  # only its own forward can start its first round
            self.average_without_ddp()
            return
        self._each_round = Counter(reversed(order))
        with self._all_trainable():
            self.run_round(only_kept=True)

    def forget_use(self) -> None:
        """Only a round clears DDP's record of which parameters were used. It spoils gradients."""
        if self.finds_unused:
            self._each_round = Counter(range(self.size))
            with self._all_trainable():
                self.run_round()

    def bucket_order(self) -> list[int]:
        """The parameters in the order of DDP's buckets. All ranks call it, between two rounds."""
        rebuild_buckets(self._ddp)
        index_of = {parameter: index for index, parameter in enumerate(self._parameters)}
        return [index_of[one] for bucket in parameters_by_bucket(self._ddp) for one in bucket]

    def learn_bucket_order(self, order: Sequence[int]) -> None:
        """A new DDP lays out its buckets by its first round, and the layout affects rounding."""
        self._each_round = Counter(reversed(order))
        self.run_round()
        rebuild_buckets(self._ddp)

    def mark_kept_as_used(self) -> None:
        """With find_unused_parameters, DDP averages only what was used since its last round."""
        self._feed(self._kept())

    @torch.no_grad()
    def average_without_ddp(self) -> None:
        group = self._ddp.process_group
        self._reshape_cleared_gradients()
        present = [parameter.grad is not None for parameter in self._parameters]
        anywhere = torch.tensor(present, dtype=torch.int32, device=self._parameters[0].device)
        dist.all_reduce(anywhere, group=group)
        gradients = []
        for parameter, is_used in zip(self._parameters, anywhere.tolist()):
            if is_used:
                if parameter.grad is None:
                    is_sparse = parameter in self._sparse
                    parameter.grad = (_no_rows if is_sparse else torch.zeros_like)(parameter)
                if parameter.grad.is_sparse:
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size(group)), group=group)
                else:
                    gradients.append(parameter.grad)
        for similar in group_by_kind(gradients):
            flat = flatten(similar).div_(dist.get_world_size(group))
            dist.all_reduce(flat, group=group)
            for gradient, values in zip(similar, flat.split([g.numel() for g in similar])):
                gradient.copy_(values.view(gradient.shape))

    @contextmanager
    def _all_trainable(self) -> Iterator[None]:
        """A GAN freezes one side while it trains the other."""
        frozen = [one.requires_grad_(True) for one in self._parameters if not one.requires_grad]
        try:
            yield
        finally:
            for one in frozen:
                one.requires_grad_(False)

    def _arrive(self, index: int, *_: object) -> None:
        self._arrived.append(index)
        if not self._is_in_backward:
            self._is_in_backward = True
            after_backward(self._leave_backward)

    def _leave_backward(self) -> None:
        self._is_in_backward = False

    def _expected_gradients(self, outputs: list[Tensor]) -> Counter[int]:
        if not self.finds_unused:
            return self._each_round
        reached = set(nodes_behind(outputs))  # DDP marks the others as ready by itself
        return Counter(index for index, node in enumerate(self._nodes) if node in reached)

    def _kept(self) -> Counter[int]:
        return Counter(i for i, p in enumerate(self._parameters) if p.grad is not None)

    def _trainable(self, indices: Iterable[int]) -> list[Tensor]:
        return [self._parameters[i] for i in indices if self._parameters[i].requires_grad]

    def _reshape_cleared_gradients(self) -> None:
        """`zero_` makes all of a sparse tensor's axes sparse, and gloo aborts on that mismatch."""
        for table in self._sparse:
            if table.grad is not None and table.grad.is_sparse and not table.grad.dense_dim():
                table.grad = _no_rows(table)

    def _feed(self, counts: Counter[int]) -> None:
        self._reshape_cleared_gradients()
        while parameters := self._trainable(counts):
            # Backward visits the views in reverse, like a real backward. That matters, since the
            # order of DDP's first round fixes the layout of its buckets.
            with torch.enable_grad():
                # A view can't pass a sparse gradient on.
                roots = [p if p in self._sparse else p.view_as(p) for p in parameters]
            zeros = [_no_rows(r) if r.is_leaf else r.new_zeros(()).expand_as(r) for r in roots]
            torch.autograd.backward(roots, zeros)
            counts = counts - Counter(counts.keys())


def _no_rows(table: Tensor) -> Tensor:
    """A sparse gradient of zero. A row of zeros would make SparseAdam update that row."""
    rows = table.new_zeros((1, 0), dtype=torch.int64)
    return torch.sparse_coo_tensor(rows, table.new_zeros((0, *table.shape[1:])), table.shape)
