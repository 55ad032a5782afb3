"""What a run has learnt of the state that its steps change."""

from __future__ import annotations

from itertools import chain
from typing import Any

from torch import Tensor, nn

from mmoom.rollback.buffers import Buffers
from mmoom.rollback.gradients import Zeros
from mmoom.rollback.model_state import ModelState
from mmoom.rollback.optimizers import SeveralOptimizers
from mmoom.rollback.spare_memory import SpareMemory
from mmoom.utils.models import device_of
from mmoom.utils.torch_private import version

_MOST_STEPS_TO_LEARN = 10


class RunState:
    """Each step's `Rollback` reads here what to copy and where, and notes what it finds.

    changes_images: a step has written to its batch's large tensors, so they are copied too.
    yet_to_step: those of `several` optimizers that have made no update so far.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.optimizer, self.device = optimizer, device_of(model)
        self.buffers = Buffers(model)
        self.model = ModelState(model, optimizer)
        self.zero_gradients: Zeros = {}
        self.copies_gradients_to_host = False
        self.changes_images = False
        self.several = optimizer if isinstance(optimizer, SeveralOptimizers) else None
        self.yet_to_step = set(self.several.members if self.several else ())
        self.spare = SpareMemory()
        self._commits, self._largest = 0, self.buffers.layout.size

    def save_buffers(self) -> None:
        """A model that has gained modules or buffers, as by pruning, may change other things."""
        self.buffers.save()
        if self.buffers.layout.size > self._largest:
            self._largest = self.buffers.layout.size
            self.model.learn_again()

    def note_commit(self, has_updated: bool) -> None:
        """A generator may train only in every fifth step, which then changes more than others."""
        self._commits += 1
        if not self.yet_to_step or self._commits >= _MOST_STEPS_TO_LEARN:
            self.model.note_commit(has_updated)

    def parameters(self) -> list[Tensor]:
        found = list(chain.from_iterable(group['params'] for group in self.optimizer.param_groups))
        return list({id(one): one for one in found}.values()) if self.several else found

    def all_parameters(self) -> list[Tensor]:
        """Also those of the model that are frozen, or that another optimizer trains."""
        found = {id(one): one for one in (*self.parameters(), *self.buffers.layout.parameters)}
        return list(found.values())

    def note_zero_grad(self) -> None:
        """On torch 1.13, `zero_grad` keeps the tensors."""
        gradients = (parameter.grad for parameter in self.parameters())
        self.zero_gradients = {id(one): version(one) for one in gradients if one is not None}
