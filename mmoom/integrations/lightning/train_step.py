"""Run the parts of Lightning's closure as a guarded pass."""

from __future__ import annotations

import functools
from collections import OrderedDict
from contextlib import nullcontext
from typing import Any, ContextManager, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.data import default_collate

from mmoom.batch.base import Part
from mmoom.batch.joining import Joiner
from mmoom.integrations.lightning import private
from mmoom.integrations.lightning.step_logs import StepLogs
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.integrations.pytorch.session import Session
from mmoom.rollback.step_state import Beside
from mmoom.rollback.variables import variables_of
from mmoom.step.attempt import Attempt
from mmoom.step.work import Work
from mmoom.utils.patching import patched


class TrainingStep(Work):
    """`arguments` are those of `training_step`, of which the first is the batch.

    listeners: the callbacks that run inside a step, whose state is rolled back with it.
    counting: other objects whose state is copied in every step.
    """

    updates_later = True

    def __init__(
        self,
        trainer: Any,
        passes: private.Passes,
        arguments: Mapping[str, Any],
        session: Session,
        listeners: Sequence[Any],
        counting: Sequence[Any],
    ) -> None:
        batch = next(iter(arguments.values()))
        # Only this function is known to make a list of fields. Another's may be one of samples.
        collate = getattr(trainer.train_dataloader, 'collate_fn', None)
        self._has_fields = type(batch) is list and collate is default_collate
        self.batch: Arguments = session.batch(batch if self._has_fields else [batch], {})
        self.closes_window = private.closes_window(trainer)
        self._logs = StepLogs(trainer)
        self._trainer, self._module = trainer, trainer.lightning_module
        self._optimizer = trainer.optimizers[0]
        self._passes, self._arguments, self._listeners = passes, arguments, listeners
        variables = functools.partial(variables_of, type(self._module).training_step)
        self.beside = Beside(variables, [*listeners, *counting])
        self._hook = private.running_hook(self._module)
        self._outputs: list[tuple[Part, dict[str, Any]]] = []
        # The last update's gradients stay until this forward has run. No rollback may bring them
        # back, nor keep them alive, so they are out of its sight between attempts.
        self._stale = self._take_gradients() if passes.zero_grad else []

    def run(self, part: Part, attempt: Attempt) -> Any:
        forward, zero_grad, backward = self._passes
        given, _ = self.batch.select(part.samples)
        arguments = OrderedDict(self._arguments)
        arguments[next(iter(arguments))] = given if self._has_fields else given[0]
        zeroes = zero_grad is not None and not attempt.holds_gradients
        if zeroes:
            self._give_gradients_back()
        try:
            with nullcontext() if part.share == 1 else self._logs.recording():
                with self._keeping_forward():
                    result = forward(arguments)
                if zeroes and zero_grad is not None:
                    zero_grad()
                    self._stale = [pair for pair in self._stale if pair[0].grad is not None]
                if result.closure_loss is not None:
                    self._outputs.append((part, result.asdict()))
                    self._backward(result, backward, attempt)
        finally:
            private.set_running_hook(self._module, self._hook)
        if self.closes_window:
            attempt.approve_update()
        if len(self._outputs) <= 1:
            return result
        joiner, outputs = self._joiner(), [dict(one) for _, one in self._outputs]
        loss = joiner.weighted([one.pop('loss') for one in outputs])
        return private.result_of(self._trainer, loss, joiner.joined(outputs))

    def finish(self, was_skipped: bool) -> None:
        if was_skipped:
            private.forget_step_values(self._trainer)
        self._logs.log_as_one_batch(self._joiner())
        self._outputs, self._stale = [], []

    def updaters(self) -> list[Any]:
        return [vars(listener) for listener in self._listeners]

    def forget(self) -> None:
        self._logs.undo()
        self._outputs.clear()

    def update(self, is_healthy: bool) -> None:
        """Only for a trial. The module's hooks take part, since they may clip the gradients."""
        plugin = self._trainer.precision_plugin
        plugin.optimizer_step(self._optimizer, self._module, lambda: torch.zeros(()))
        self._logs.undo()
        self._optimizer.zero_grad()

    def _joiner(self) -> Joiner:
        window = self._trainer.accumulate_grad_batches
        losses = (outputs['loss'] for _, outputs in self._outputs if len(self._outputs) > 1)
        return Joiner([part for part, _ in self._outputs], [[one * window] for one in losses])

    def _backward(self, result: Any, backward: Any, attempt: Attempt) -> None:
        loss, window = result.closure_loss, self._trainer.accumulate_grad_batches
        terms = {**result.extra, 'loss': result.loss if window == 1 else result.loss * window}
        if backward is None:  # weight averaging's last epoch only updates BatchNorm
            attempt.note_loss(loss, terms)
        else:
            backward(attempt.before_backward(loss, terms))

    def _take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        parameters = (one for group in self._optimizer.param_groups for one in group['params'])
        taken = [(one, one.grad) for one in parameters if one.grad is not None]
        for parameter, _ in taken:
            parameter.grad = None
        return taken

    def _give_gradients_back(self) -> None:
        for parameter, gradient in self._stale:
            parameter.grad = gradient

    def _keeping_forward(self) -> ContextManager[None]:
        """Under DDP, Lightning redirects `forward`, and an early error would leave it so."""
        if self._trainer.strategy.model is self._module:
            return nullcontext()
        return patched(self._module, 'forward', self._module.forward)
