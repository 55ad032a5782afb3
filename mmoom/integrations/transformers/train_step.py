"""Run the Trainer's own `training_step` as a guarded pass."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor

from mmoom.batch.base import Part
from mmoom.batch.joining import Joiner
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.integrations.pytorch.callback import refuse
from mmoom.integrations.pytorch.train_step import Optimisation
from mmoom.integrations.transformers import private
from mmoom.integrations.transformers.own_attributes import OwnAttributes
from mmoom.rollback.step_state import Beside
from mmoom.rollback.variables import Variable, variables_of
from mmoom.step.attempt import Attempt
from mmoom.step.work import Work
from mmoom.utils.patching import patched, patched_method

_NO_LABEL = -100


class TrainingStep(Work):
    """`training_step` takes the inputs. `ran_backward`: it used `accelerator.backward`."""

    updates_later = True

    def __init__(
        self,
        trainer: Any,
        setup: Optimisation,
        training_step: Callable[[Any], Tensor],
        batch: Arguments,
    ) -> None:
        self.batch: Arguments = batch
        self.closes_window = bool(trainer.accelerator.sync_gradients)
        self.own_attributes = OwnAttributes(trainer)
        self.beside = Beside(functools.partial(_variables, trainer, self.own_attributes))
        self.ran_backward = True
        self._trainer, self._setup, self._training_step = trainer, setup, training_step
        self._window = private.window_length(trainer)
        self._losses: list[tuple[Part, Tensor]] = []
        self._logs: list[list[tuple[dict[str, Any], Any, Any]]] = []

    def run(self, part: Part, attempt: Attempt) -> Tensor:
        accelerator, window = self._trainer.accelerator, self._window
        backward, self.ran_backward = accelerator.backward, False
        [inputs], _ = self.batch.select(part.samples)
        labels = inputs.get('labels') if isinstance(inputs, Mapping) else None

        def guarded_backward(loss: Tensor, **kwargs: Any) -> None:
            self.ran_backward, loss = True, _zero_without_labels(loss, labels)
            terms = {} if window == 1 else {'loss': loss.detach() * window}
            backward(attempt.before_backward(loss, terms), **kwargs)

        def hold(logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            self._logs[-1].append((dict(logs), args, kwargs))

        self._logs.append([])
        holding = patched_method(self._trainer, 'log', hold)
        with patched(accelerator, 'backward', guarded_backward), holding:
            loss = self._training_step(inputs)
        if not self.ran_backward:
            if part.weight != 1:
                name = type(self._trainer).__name__
                refuse(f"this rescue in {name}, whose step doesn't call accelerator.backward")
            attempt.note_loss(_zero_without_labels(loss, labels), {})
        self._losses.append((part, loss))
        if self.closes_window:
            attempt.approve_update()
        if len(self._losses) == 1:
            return loss
        return self._joiner().weighted([one.nan_to_num() for _, one in self._losses])

    def release_logs(self, log: Callable[..., None]) -> None:
        """Pass on what the step gave to `trainer.log`. A split batch is logged as one."""
        for calls in zip(*self._logs):
            _, args, kwargs = calls[-1]
            log(self._joiner().joined([logs for logs, _, _ in calls]), *args, **kwargs)

    def forget(self) -> None:
        self._losses.clear()
        self._logs.clear()
        self.own_attributes.restore()

    def update(self, is_healthy: bool) -> None:
        """Only for a trial, which the Trainer's callbacks must not see."""
        self._setup.clip_and_step()
        self._setup.optimizer.zero_grad()

    def _joiner(self) -> Joiner:
        forms = [(loss, loss * self._window) for _, loss in self._losses]
        return Joiner([part for part, _ in self._losses], forms)


def _zero_without_labels(loss: Tensor, labels: Any) -> Tensor:
    """A mean over no labels is 0 / 0. Its gradients are sound, and the stock run trains on."""
    if not isinstance(labels, Tensor) or labels.dtype is not torch.long:
        return loss
    has_none = labels.eq(_NO_LABEL).all().to(loss.device, non_blocking=loss.is_cuda)
    loss = loss.clone()
    loss.detach().masked_fill_(has_none & loss.isnan(), 0)  # backward passes through as before
    return loss


def _variables(trainer: Any, own: OwnAttributes) -> Iterator[Variable]:
    yield from own.variables()
    for function in filter(None, (type(trainer).compute_loss, trainer.compute_loss_func)):
        yield from variables_of(function)
