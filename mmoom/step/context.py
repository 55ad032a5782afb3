"""What the parts of the guarded step share for the length of a run."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from mmoom.distributed.replicas import Replicas
from mmoom.errors import TrainingStopped
from mmoom.journal import Journal
from mmoom.memory.budget import budget_for
from mmoom.oom.rescues.recompute import Recomputer
from mmoom.step.buffers import Buffers
from mmoom.utils.forward_state import device_of
from mmoom.utils.trees import tensors_in


@dataclass
class RunContext:
    """`model` is outside any DDP wrapper. `save` writes a checkpoint, and returns its path."""

    model: nn.Module
    optimizer: Optimizer
    journal: Journal
    replicas: Replicas = field(default_factory=Replicas)
    scaler: Any = None
    save: Callable[[], str] | None = None

    def __post_init__(self) -> None:
        self.device = device_of(self.model)
        self.peers = self.replicas.peers
        self.buffers = Buffers(self.model)
        self.recomputer = Recomputer(self.model)

        # The policies set these.
        self.checks_finite = False
        self.catches_out_of_memory = False
        self.budget = budget_for(self.device, None, self.resident_tensors)
        self.around_update: Callable[[], ContextManager[None]] = nullcontext

        # One step leaves these for the next.
        self.copies_gradients_to_host = False
        self.window_has_gradients = False
        self.window_overflowed = False
        self.changes_images: bool | None = None

    @property
    def scales_gradients(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group['params']]

    def resident_tensors(self) -> Iterator[Tensor]:
        yield from self.model.parameters()
        yield from self.model.buffers()
        yield from tensors_in(list(self.optimizer.state.values()))

    def stop(self, kind: str, message: str, **details: Any) -> TrainingStopped:
        """Save the weights, which the caller knows to be sound. All ranks call it together."""
        if self.save is not None:
            with self.journal.optional('save the last good weights'):
                message += f'\nThe last good weights are in {self.save()}.'
        error = self.journal.stop(kind, message, **details)
        self.peers.highest(0)  # the launcher kills rank 0, mid-save, once another rank exits
        return error
