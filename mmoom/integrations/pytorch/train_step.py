"""One step of a hand-written loop, as a guarded pass."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.batch.base import Part
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.integrations.pytorch.prepared import is_prepared, unprepared
from mmoom.rollback.objects import is_a, reachable
from mmoom.rollback.step_state import Beside
from mmoom.rollback.variables import Variable, variables_of
from mmoom.step.attempt import Attempt
from mmoom.step.work import Work


@dataclass(frozen=True)
class Optimisation:
    """`model` is in its DDP wrapper, if it has one, and `optimizer` in accelerate's."""

    model: nn.Module
    optimizer: Any
    scaler: Any
    clip_grad_norm: float | None

    def clip_and_step(self) -> None:
        if self.clip_grad_norm is not None:
            if self.scaler is not None:
                self.scaler.unscale_(unprepared(self.optimizer))
            parameters = [p for group in self.optimizer.param_groups for p in group['params']]
            nn.utils.clip_grad_norm_(parameters, self.clip_grad_norm)
        if self.scaler is None or (is_prepared(self.optimizer) and self.optimizer.scaler):
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()


class LossStep(Work):
    def __init__(
        self,
        setup: Optimisation,
        compute_loss: Callable[..., Any],
        batch: Arguments,
        window: int,
        closes_window: bool,
    ) -> None:
        self.batch: Arguments = batch
        self._window, self.closes_window = window, closes_window
        self._setup = setup
        self._compute_loss = compute_loss
        self._losses: list[Tensor] = []
        self.has_updated = False
        self.beside = Beside(functools.partial(_variables, compute_loss, batch.data))

    def run(self, part: Part, attempt: Attempt) -> Tensor:
        setup, (args, kwargs) = self._setup, self.batch.select(part.samples)
        skips_sync = isinstance(setup.model, DistributedDataParallel) and not self.closes_window
        with setup.model.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
            loss, terms = _total(self._compute_loss(*args, **kwargs))
            self._losses.append(loss.detach() * part.weight)
            scaled = loss if self._window == 1 else loss / self._window
            scaled = attempt.before_backward(scaled, {**terms, 'loss': loss})
            (scaled if setup.scaler is None else setup.scaler.scale(scaled)).backward()
        total = torch.stack(self._losses).sum()
        if self.closes_window:
            with attempt.update():
                self.update(attempt.is_healthy)
            attempt.note_zero_grad()
        return total

    def forget(self) -> None:
        self._losses.clear()
        self.has_updated = False

    def update(self, is_healthy: bool) -> None:
        self.has_updated = True
        try:
            self._setup.clip_and_step()
        finally:  # after Ctrl-C too, or these gradients would join the next update
            self._setup.optimizer.zero_grad()


def _variables(compute_loss: Callable[..., Any], arguments: Any) -> Iterable[Variable]:
    given = [item for item in reachable([arguments]) if is_a(item, nn.Module)]
    modules = [Variable.constant(type(module).__name__, module) for module in given]
    return [*modules, *variables_of(compute_loss)]


def _total(result: Any) -> tuple[Tensor, Mapping[str, Any]]:
    terms = result if isinstance(result, Mapping) else {}
    values = list(terms.values()) or [result]
    if not all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
        raise TypeError(
            'compute_loss must return a tensor with one value, or a dict of such tensors, which '
            f'are summed. It returned {result!r:.200}'
        )
    return sum(values[1:], values[0]), terms
