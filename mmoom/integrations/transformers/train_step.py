"""Run the Trainer's own `training_step` as a guarded pass."""

from __future__ import annotations

from typing import Any, Callable, Iterator

from torch import Tensor

from mmoom.batch.base import Part
from mmoom.batch.joining import joined
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.integrations.pytorch.callback import refuse
from mmoom.integrations.pytorch.train_step import Optimisation
from mmoom.integrations.transformers import private
from mmoom.rollback.objects import reachable
from mmoom.rollback.snapshot import Snapshot
from mmoom.rollback.step_state import Beside
from mmoom.rollback.variables import Variable, variables_of
from mmoom.step.attempt import Attempt
from mmoom.step.work import Work
from mmoom.utils.patching import patched, patched_method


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
        self.beside = Beside(self._variables)
        self.ran_backward = True
        self._trainer, self._setup, self._training_step = trainer, setup, training_step
        self._losses: list[Tensor] = []
        self._logs: list[tuple[Part, list[dict[str, Any]]]] = []
        # A subclass may count its steps, or gather values to log.
        self._own = _own_attributes(trainer)
        self._own_contents = Snapshot(reachable(self._own.values()), with_large=False)

    def run(self, part: Part, attempt: Attempt) -> Tensor:
        accelerator, window = self._trainer.accelerator, private.window_length(self._trainer)
        backward, self.ran_backward = accelerator.backward, False

        def guarded_backward(loss: Tensor, **kwargs: Any) -> None:
            self.ran_backward = True
            terms = {} if window == 1 else {'loss': loss.detach() * window}
            backward(attempt.before_backward(loss, terms), **kwargs)

        def hold(logs: dict[str, Any], start_time: float | None = None) -> None:
            self._logs[-1][1].append(dict(logs))

        [inputs], _ = self.batch.select(part.samples)
        self._logs.append((part, []))
        holding = patched_method(self._trainer, 'log', hold)
        with patched(accelerator, 'backward', guarded_backward), holding:
            loss = self._training_step(inputs)
        if not self.ran_backward:
            if part.weight != 1:
                name = type(self._trainer).__name__
                refuse(f"this rescue in {name}, whose step doesn't call accelerator.backward")
            attempt.note_loss(loss, {})
        self._losses.append(loss if part.weight == 1 else loss * part.weight)
        if self.closes_window:
            attempt.approve_update()
        return sum(self._losses[1:], self._losses[0])

    def held_logs(self) -> Iterator[dict[str, Any]]:
        """What the step gave to `trainer.log`. The parts of a split batch are one batch."""
        parts = [part for part, _ in self._logs]
        for calls in zip(*(logs for _, logs in self._logs)):
            yield joined(list(zip(parts, calls)))

    def forget(self) -> None:
        self._losses.clear()
        self._logs.clear()
        for name in _own_attributes(self._trainer).keys() - self._own.keys():
            delattr(self._trainer, name)
        vars(self._trainer).update(self._own)
        self._own_contents.restore()

    def update(self, is_healthy: bool) -> None:
        """Only for a trial, which the Trainer's callbacks must not see."""
        self._setup.clip_and_step()
        self._setup.optimizer.zero_grad()

    def _variables(self) -> Iterator[Variable]:
        trainer = self._trainer
        yield from (Variable(f'trainer.{name}', vars(trainer), name) for name in self._own)
        for function in (type(trainer).compute_loss, trainer.compute_loss_func):
            yield from variables_of(function) if function is not None else ()


def _own_attributes(trainer: Any) -> dict[str, Any]:
    attributes = vars(trainer)
    return {name: attributes[name] for name in attributes.keys() - private.stock_names()}
