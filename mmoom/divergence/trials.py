"""Evidence for a suspicion: the batch's loss with other weights. Everything is put back."""

from __future__ import annotations

import copy
import functools
import math
import statistics
import sys
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor

from mmoom.divergence.history import exceeds
from mmoom.divergence.kept_states import KeptState, copy_parameters, on_every_rank, write_parameters
from mmoom.memory.host_copies import copy_to_host
from mmoom.memory.host_limits import share_of_free_memory
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.rollback.forward_state import RandomState
from mmoom.rollback.objects import reachable
from mmoom.rollback.snapshot import Snapshot
from mmoom.step.policy import Attempter
from mmoom.step.recipe import Recipe, Status, Until
from mmoom.step.transaction import Transaction
from mmoom.utils.patching import entered, patched
from mmoom.utils.tensors import bytes_of, is_strided, write_into
from mmoom.utils.torch_private import local_shard

# A hard batch's loss falls after its update, or rises a little. A ruinous step overshoots by far.
HARM = 10
# Not zeros, by which a normalisation would divide.
_BLANK_SCALE = 1e-4


class Trials:
    """For one batch. All ranks call each method together. A loss is their mean, or else NaN."""

    def __init__(self, step: Transaction, recipe: Recipe, inner: Attempter) -> None:
        self._step, self._context, self._peers = step, step.context, step.context.peers
        self._recipe, self._inner = recipe, inner

    def loss(self) -> float:
        outcome = self._inner(replace(self._recipe, until=Until.LOSS))
        if outcome.status is Status.NON_FINITE:
            return math.inf
        if outcome.status or outcome.loss is None:
            return math.nan
        return self._mean(outcome.loss if math.isfinite(outcome.loss) else math.inf)

    def blank_loss(self, state: KeptState | None) -> float:
        """That of a model that ignores its input. It says what a high loss is, on any scale.

        It has the biases of this earlier state, so it still knows how often each class comes.
        """
        with self._other_weights(functools.partial(self._blank_out, state)) as is_ready:
            loss = self.loss() if is_ready else math.nan
        return loss if math.isfinite(loss) else math.nan

    def loss_with(self, state: KeptState) -> float:
        with self._other_weights(state.load_parameters) as is_ready:
            return self.loss() if is_ready else math.nan

    def status_with(self, state: KeptState) -> Status | None:
        """That of forward and backward, or None if there is no room to try."""
        with self._other_weights(state.load_parameters) as is_ready:
            recipe = replace(self._recipe, until=Until.BACKWARD)
            return self._inner(recipe).status if is_ready else None

    def harm_of_update(self, earlier: KeptState | None) -> str | None:
        """Make the step's update. If the same batch's loss is then far higher, say so."""
        gradients: dict[Tensor, Tensor] = {}
        recipe = replace(self._recipe, until=Until.BACKWARD)
        outcome = self._inner(recipe.within(functools.partial(self._copying, gradients)))
        if outcome.status or outcome.loss is None:
            return None
        before, after = self._mean(outcome.loss), math.nan
        with self._updated_with(gradients) as is_ready:
            if is_ready:
                is_ruined = bool(non_finite_weights(self._context.model, self._context.device))
                after = math.inf if self._peers.highest(is_ruined)[0] else self.loss()
        # `max` passes over a blank loss that is NaN.
        is_harm = exceeds(after, before, HARM)
        is_harm = is_harm and exceeds(after, max(before, self.blank_loss(earlier)), HARM)
        harm = f"In a trial, its update raised this batch's loss from {before:.3g} to {after:.3g}."
        return harm if is_harm else None

    def _mean(self, loss: float) -> float:
        return statistics.fmean(self._peers.gather(loss))

    @contextmanager
    def _copying(self, gradients: dict[Tensor, Tensor]) -> Iterator[None]:
        yield
        found = (one for one in self._context.gradient_holders() if one.grad is not None)
        gradients.update({one: copy_to_host(one.grad) for one in found})  # type: ignore[arg-type]

    @contextmanager
    def _updated_with(self, gradients: dict[Tensor, Tensor]) -> Iterator[bool]:
        step, context = self._step, self._context
        saved = on_every_rank(context, 'copy the weights, to try an update', self._copy_for_update)
        if saved is None:
            yield False
            return
        window = copy.copy(step.rollback.gradients)  # the step's own is released meanwhile
        has_updated, random_state = False, RandomState(context.device)  # an update may add noise
        try:
            with context.journal.optional('try an update'), _without_hooks(context.optimizer):
                for parameter in context.gradient_holders():
                    values = gradients.pop(parameter, None)
                    parameter.grad = None if values is None else values.to(parameter.device)
                step.update(is_logged=False)
                has_updated = True
            random_state.restore()
            step.start_anew()
            yield not self._peers.highest(not has_updated)[0]
        finally:
            saved.restore()
            step.work.forget()
            with context.replicas.rolling_back():
                window.restore()
            step.start_anew()

    def _copy_for_update(self) -> Snapshot | None:
        optimizer, scaler = self._context.optimizer, self._context.scaler
        held = [optimizer, getattr(scaler, '__dict__', None), *self._step.work.updaters()]
        objects = reachable(held, most=sys.maxsize)
        size = bytes_of([one for one in objects if isinstance(one, Tensor)])
        has_room = size < share_of_free_memory() / 2
        return Snapshot(objects, with_large=True, on_host=True) if has_room else None

    @contextmanager
    def _other_weights(self, load: Callable[[], None]) -> Iterator[bool]:
        take = functools.partial(copy_parameters, self._context.model)
        present = on_every_rank(self._context, 'try a batch with other weights', take)
        if present is None:
            yield False
            return
        try:
            load()
            self._step.start_anew()
            yield True
        finally:
            write_parameters(self._context.model, present)
            self._step.start_anew()

    @torch.no_grad()
    def _blank_out(self, state: KeptState | None) -> None:
        if state is not None:
            state.load_parameters()
        generator = torch.Generator().manual_seed(0)
        for one in self._context.parameters():
            if one.requires_grad and one.dim() > 1 and is_strided(shard := local_shard(one)):
                noise = torch.randn(shard.shape, generator=generator, device='cpu')
                write_into(one, noise.mul_(_BLANK_SCALE))


def _without_hooks(optimizer: Any) -> ContextManager[None]:
    """A hook may count the steps, or keep an average of the weights, where no copy reaches."""
    tables = [one for one in vars(optimizer) if one.endswith(('step_pre_hooks', 'step_post_hooks'))]
    return entered(patched(optimizer, name, {}) for name in tables)
