"""What all steps of a run share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

from torch import Tensor, nn

from mmoom.distributed.peers import Replicas
from mmoom.errors import TrainingStopped
from mmoom.events.journal import Journal
from mmoom.rollback.run_state import RunState
from mmoom.step.recipe import Status
from mmoom.utils.trees import tensors_in


class Listener:
    """It has a part in a run's stop, whichever policy asks for that. All ranks call it together."""

    def before_giving_up(self, is_last: bool) -> None:
        """The present step won't train. The weights are still those that it began with."""

    def trusts_weights(self) -> bool:
        return True


@dataclass
class RunContext:
    """`model` is outside any DDP wrapper. `save` writes a checkpoint, and returns its path.

    optimizer: several come as one `SeveralOptimizers`, which has their scalers too.
    averages: modules that follow the model's weights, such as its EMA.
    suits_fit: the run has a config that `mmoom fit` can measure, so messages may suggest that.
    """

    model: nn.Module
    optimizer: Any
    journal: Journal
    replicas: Replicas
    scaler: Any = None
    save: Callable[[], str] | None = None
    averages: Sequence[nn.Module] = ()
    suits_fit: bool = False

    def __post_init__(self) -> None:
        self.state = RunState(self.model, self.optimizer)
        self.device, self.peers = self.state.device, self.replicas.peers
        self.has_several_optimizers = self.state.several is not None
        self.listeners: list[Listener] = []
        self.last_step_raised = False
        self.begin_window()

    @property
    def optimizers(self) -> list[Any]:
        return self.optimizer.members if self.has_several_optimizers else [self.optimizer]

    @property
    def scalers(self) -> list[Any]:
        own = self.optimizer.scalers if self.has_several_optimizers else [self.scaler]
        return list(filter(None, own))

    def begin_window(self) -> None:
        """A window is the batches whose gradients are accumulated for one update."""
        self.window_has_gradients, self.window_status = False, Status.HEALTHY

    def note_restored_gradients(self, are_accumulated: bool) -> None:
        """After a resume. With several optimizers they may hold an overflow, to be dropped."""
        self.state.note_zero_grad()
        if not self.has_several_optimizers:
            self.window_has_gradients = are_accumulated
        elif are_accumulated and self.scalers:
            self.window_status = Status.OVERFLOW

    def parameters(self) -> list[Tensor]:
        return self.state.parameters()

    def gradient_holders(self) -> list[Tensor]:
        """The parameters, and where a sharded model keeps their gradients within a window."""
        return [*self.parameters(), *self.replicas.unreduced]

    def drop_gradients(self) -> None:
        for holder in self.replicas.unreduced:
            holder.grad = None
        self.optimizer.zero_grad()
        self.state.note_zero_grad()
        self.begin_window()

    def resident_tensors(self) -> list[Tensor]:
        return [*self.model.parameters(), *self.model.buffers(), *tensors_in(self.optimizer.state)]

    def give_up_step(self, is_last: bool) -> None:
        for listener in self.listeners:
            listener.before_giving_up(is_last)

    def stop(
        self, kind: str, message: str, are_weights_good: bool = True, **details: Any
    ) -> TrainingStopped:
        """Save the weights, and return the error to raise. All ranks call it together."""
        self.give_up_step(is_last=True)
        are_good = all(one.trusts_weights() for one in self.listeners) and are_weights_good
        which = 'last good weights' if are_good else 'present weights, which may be spoiled,'
        if self.save is not None:
            with self.journal.optional('save the weights'):
                message += f'\nThe {which} are in {self.save()}.'
        error = self.journal.stop(kind, message, **details)
        self.peers.highest(0)  # wait for rank 0 to save: the launcher kills it once a rank exits
        return error
