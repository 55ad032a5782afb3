"""Run a model's own `train_step` as a guarded pass."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Callable, ContextManager, Sequence

import torch
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from mmoom.batch.base import Part
from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.private import set_iteration_count
from mmoom.rollback.forward_state import Attributes
from mmoom.rollback.step_state import Beside
from mmoom.step.attempt import Attempt
from mmoom.step.work import Work
from mmoom.utils.patching import patched


class SkippedOutputs(dict):
    """Empty, so that logged averages ignore it. Hooks that ask for a loss get the last one."""

    def __missing__(self, key: str) -> Tensor:
        history = MessageHub.get_current_instance().log_scalars.get(f'train/{key}')
        return torch.tensor(0.0 if history is None else float(history.current()))


def recording_terms(model: Any, terms: dict[str, Any]) -> ContextManager[None]:
    """The named values of each loss that the model parses go to `terms`."""
    if (parse_losses := getattr(model, 'parse_losses', None)) is None:
        return nullcontext()

    def parse_and_record(losses: Any) -> Any:
        parsed = parse_losses(losses)
        if isinstance(parsed, tuple) and isinstance(parsed[-1], dict):
            terms.update(parsed[-1])
        return parsed

    return patched(model, 'parse_losses', parse_and_record)


def logging_norm(wrapper: OptimWrapper, is_finite: bool) -> ContextManager[None]:
    """Gradient clipping logs to the message hub, where one NaN would make the average NaN."""
    if is_finite:
        return nullcontext()
    return patched(wrapper, 'message_hub', SimpleNamespace(update_scalar=lambda *_: None))


@dataclass(eq=False)
class ModelStep(Work):
    """What a step has in common with one optimizer and with several."""

    model: nn.Module  # the runner's model, in its DDP wrapper if it has one
    unwrapped: Any
    train_step: Callable[..., Any]
    wrapper: OptimWrapper
    batch: MMBatch
    helpers: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self._preprocessor = getattr(self.unwrapped, 'data_preprocessor', None)
        resizers = [] if self._preprocessor is None else list(self._preprocessor.modules())
        self.beside = Beside(helpers=[*self.helpers, *resizers], resizers=resizers)
        self._hub = MessageHub.get_current_instance()
        self._info_before = dict(self._hub.runtime_info)  # a model may count there
        self._scalars_before: tuple[dict[str, Any], Attributes] | None = None

    def note_scalars(self) -> None:
        """Call it before a pass, since a model may log values itself, and so does clipping."""
        if self._scalars_before is None:
            scalars = dict(self._hub.log_scalars)
            self._scalars_before = scalars, Attributes(scalars.values())

    def forget(self) -> None:
        _refill(self._hub.runtime_info, self._info_before)
        if self._scalars_before is not None:
            (scalars, histories), self._scalars_before = self._scalars_before, None
            _refill(self._hub.log_scalars, scalars)
            histories.restore()  # each update of a history makes new arrays
        self.batch.forget()


@dataclass(eq=False)
class TrainStep(ModelStep):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.closes_window = self.wrapper.should_sync()
        self.stepped_wrapper = False
        # A custom train_step may call the preprocessor twice, or not at all.
        owner = type(self.model).train_step  # type: ignore[attr-defined]
        self._splits_late = owner is BaseModel.train_step or owner.__module__.startswith('mmengine')
        self._count = self.wrapper.inner_count
        self._logged: list[tuple[Part, dict[str, Any]]] = []

    def run(self, part: Part, attempt: Attempt) -> Any:
        wrapper, model = self.wrapper, self.unwrapped
        backward, step, zero_grad = wrapper.backward, wrapper.step, wrapper.zero_grad
        terms: dict[str, Any] = {}
        ran_backward = False

        def guarded_backward(loss: Tensor, **kwargs: Any) -> None:
            nonlocal ran_backward
            ran_backward = True
            backward(attempt.before_backward(loss, terms), **kwargs)

        def after_backward() -> None:
            if ran_backward:
                return
            if part.weight != 1:
                raise TrainingStopped(
                    f'{type(model).__name__}.train_step calls loss.backward() itself, so its '
                    "batches can't be split. Use optim_wrapper.update_params(loss)."
                )
            if isinstance(terms.get('loss'), Tensor):  # some wrappers skip backward on a NaN
                attempt.note_loss(terms['loss'], terms)

        def guarded_step(**kwargs: Any) -> None:
            nonlocal ran_backward
            after_backward()
            ran_backward = self.stepped_wrapper = True
            if kwargs.get('closure') is not None:
                attempt.update_with_closure(lambda: step(**kwargs))
                return
            with attempt.update(), logging_norm(wrapper, attempt.is_healthy):
                step(**kwargs)

        def guarded_zero_grad(**kwargs: Any) -> None:
            if not attempt.holds_gradients:
                zero_grad(**kwargs)
                attempt.note_zero_grad()

        self.note_scalars()
        set_iteration_count(wrapper, self._count)
        self._logged.append((part, terms))
        on_backward = patched(wrapper, 'backward', guarded_backward)
        on_step = patched(wrapper, 'step', guarded_step)
        on_zero_grad = patched(wrapper, 'zero_grad', guarded_zero_grad)
        on_losses = recording_terms(model, terms)
        serving = self.batch.serving(part, self._preprocessor if self._splits_late else None)
        with on_backward, on_step, on_zero_grad, on_losses, serving as data:
            outputs = self.train_step(data, optim_wrapper=wrapper)
        after_backward()
        return self._joined(outputs) if len(self._logged) > 1 else outputs

    def updaters(self) -> list[Any]:
        return [vars(self.wrapper)]

    def forget(self) -> None:
        super().forget()
        set_iteration_count(self.wrapper, self._count)
        self._logged.clear()

    def update(self, is_healthy: bool) -> None:
        with logging_norm(self.wrapper, is_healthy):
            self.wrapper.step()
        self.wrapper.zero_grad()

    def skip(self) -> Any:
        set_iteration_count(self.wrapper, self._count + 1)
        return SkippedOutputs()

    @torch.no_grad()
    def _joined(self, outputs: Any) -> Any:
        """Sum the losses with their backward weights. Average other values, such as accuracy."""
        if not isinstance(outputs, dict):
            return outputs
        joined = dict(outputs)
        for key in outputs:
            if all(key in terms for _, terms in self._logged):
                joined[key] = sum(
                    terms[key] * (part.weight if 'loss' in key else part.share)
                    for part, terms in self._logged
                )
        return joined


def _refill(table: dict[str, Any], contents: dict[str, Any]) -> None:
    table.clear()
    table.update(contents)
