"""How the ranks agree, and keep their models equal. These defaults are for one process."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator, Sequence, TypeVar

from torch import Tensor

from mmoom.distributed import fsdp_private as fsdp
from mmoom.errors import TrainingStopped

Item = TypeVar('Item')


class LostContact(TrainingStopped):
    """Another rank has died or is stuck."""


class Peers:
    """One process alone. Every rank must make the same calls in the same order."""

    rank = 0
    size = 1

    def highest(self, *values: int) -> tuple[int, ...]:
        """Each value's maximum over the ranks. It costs one small vote."""
        return values

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item. Its cost grows with the ranks, so healthy steps don't call it."""
        return [item]

    def collect(self, item: Item) -> list[Item]:
        """As `gather`, for large items. Only rank 0 gets them, and the others get none."""
        return [item]


class PeerFailed(BaseException):
    """Ends a healthy rank's attempt. It is not an Exception, so models don't catch it."""


class Replicas:
    """The model of one process alone, which has nothing to agree on.

    However the model is spread, its step may call any sharded model of the process, such as a
    teacher. So every kind of replicas looks after those.
    """

    peers = Peers()
    # After `settle`: a failed rank sent zeros or ended this pass, which may explain a fault here.
    was_misled = False
    # Where a sharded model keeps gradients that it hasn't averaged. Each has `grad` and `device`.
    unreduced: Sequence[Any] = ()

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """Inside it, a sharded model's modules hold their shards, except during the passes."""
        fsdp.show_shards(fsdp.groups_in_process())
        try:
            yield
        finally:
            self.before_passes()

    def all_unreduced(self) -> Sequence[Any]:
        """Those that hold a gradient now, of all the models that a rollback resets."""
        places = fsdp.unreduced_of(fsdp.groups_in_process())
        return [place for place in places if place.grad is not None]

    def attempt(self, reduces: bool) -> ContextManager[None]:
        """Surrounds an attempt, which ends with `settle`. `reduces`: it will average gradients."""
        return nullcontext()

    def before_passes(self) -> None:
        """The user's code is about to run."""
        fsdp.show_gathered(fsdp.groups_in_process())

    def after_passes(self) -> None:
        """The checks are about to read the model and its gradients."""
        fsdp.show_shards(fsdp.groups_in_process())

    def alone(self) -> ContextManager[None]:
        """Surrounds a pass whose gradients are not to be averaged."""
        return nullcontext()

    def before_backward(self, loss: Tensor) -> None:
        """Backward is about to start from this loss."""

    def require_whole_backward(self) -> None:
        """Raise if this rank's backward left out something that the others are waiting for."""

    def settle(self, status: int) -> int:
        """Take this rank's status (0 is healthy), and return the worst of all."""
        return status

    def approve(self) -> None:
        """The attempt is committed, and its update is about to be made."""

    @contextmanager
    def rolling_back(self) -> Iterator[None]:
        """Surrounds putting the gradients and buffers back."""
        states = fsdp.states_in_process()
        # An interrupted reduction records no event, and may still be adding to the gradients.
        fsdp.wait_for_device(states)
        fsdp.reset(states)
        yield

    def reduce_kept_gradients(self) -> None:
        """Average a window's gradients, when the batch that would have done it was skipped."""

    def close(self) -> None:
        """Training is over."""
