"""Run a `train_step` that is given an OptimWrapperDict as one guarded pass."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any, Callable, Iterator, Sequence

from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from mmoom.batch.base import Part
from mmoom.integrations.mmengine.train_step import ModelStep, SkippedOutputs, recording_terms
from mmoom.rollback.forward_state import Attributes
from mmoom.rollback.optimizers import SeveralOptimizers, Updater
from mmoom.step.attempt import Attempt
from mmoom.step.staged_attempt import StagedAttempt
from mmoom.utils.patching import patched


def optimizers_in(wrappers: Sequence[OptimWrapper]) -> SeveralOptimizers:
    return SeveralOptimizers(list(map(_updater_of, wrappers)))


@dataclass(eq=False)
class StagedStep(ModelStep):
    """A skipped batch counts for no wrapper, so each of them still gets whole windows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.closes_window = False
        self._wrappers = list(dict.fromkeys(self.wrapper.values()))
        self._counts = Attributes([*self._wrappers, *self._own_schedulers()])
        self._norms: list[Callable[[], None]] = []

    def run(self, part: Part, attempt: Attempt) -> Any:
        assert isinstance(attempt, StagedAttempt)
        gates = _Gates(attempt, self._norms)
        with gates.around(self.unwrapped, self._wrappers), self.batch.serving(part, None) as data:
            return self.train_step(data, optim_wrapper=self.wrapper)

    def log_norms(self) -> None:
        """Those that clipping has measured, once it is known that their updates stay."""
        for log in self._norms:
            log()

    def forget(self) -> None:
        super().forget()
        self._counts.restore()
        self._norms.clear()

    def update(self, is_healthy: bool) -> None:
        raise NotImplementedError("Only the model's train_step knows when its optimizers step.")

    def skip(self) -> Any:
        return SkippedOutputs()

    def _own_schedulers(self) -> list[Any]:
        """Those that the model keeps, and steps itself."""
        optimizers = {id(wrapper.optimizer) for wrapper in self._wrappers}
        held = (one for one in vars(self.unwrapped).values() if type(one).__dictoffset__)
        return [one for one in held if id(vars(one).get('optimizer')) in optimizers]


class _Gates:
    """Hand each backward and update to the attempt, also those that bypass the wrappers."""

    def __init__(self, attempt: StagedAttempt, norms: list[Callable[[], None]]) -> None:
        self._attempt, self._norms = attempt, norms
        self._terms: dict[str, Any] = {}
        self._is_in_backward = self._is_in_step = False

    @contextmanager
    def around(self, model: nn.Module, wrappers: Sequence[OptimWrapper]) -> Iterator[None]:
        bare_backward: Any = functools.partial(self._backward, Tensor.backward)
        with ExitStack() as stack:
            stack.enter_context(recording_terms(model, self._terms))
            stack.enter_context(patched(Tensor, 'backward', lambda *a, **k: bare_backward(*a, **k)))
            for wrapper in wrappers:
                backward = functools.partial(self._backward, wrapper.backward)
                step = functools.partial(self._step, wrapper)
                stack.enter_context(patched(wrapper, 'backward', backward))
                stack.enter_context(patched(wrapper, 'step', functools.partial(step, wrapper.step)))
                stack.enter_context(_around_step(wrapper.optimizer, step))
            yield

    def _backward(self, backward: Any, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:
            backward(loss, *args, **kwargs)
            return
        terms = dict(self._terms)
        self._terms.clear()
        with patched(self, '_is_in_backward', True):
            self._attempt.backward(loss, terms, lambda one: backward(one, *args, **kwargs))

    def _step(self, wrapper: OptimWrapper, step: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_step:
            return step(*args, **kwargs)

        def run(is_finite: bool) -> Any:
            update_scalar = wrapper.message_hub.update_scalar

            def log_later(*scalar: Any) -> None:
                if is_finite:  # one NaN would make the logged average NaN
                    self._norms.append(functools.partial(update_scalar, *scalar))

            with patched(wrapper, 'message_hub', SimpleNamespace(update_scalar=log_later)):
                return step(*args, **kwargs)

        with patched(self, '_is_in_step', True):
            return self._attempt.step(_updater_of(wrapper), run)


@contextmanager
def _around_step(optimizer: Any, around: Callable[..., Any]) -> Iterator[None]:
    """SinGAN builds schedulers within its step. They need a method here, and wrap it for good."""
    step, before, arounds = optimizer.step, vars(optimizer).get('step'), [around]

    @functools.wraps(step)
    def call(_: Any, *args: Any, **kwargs: Any) -> Any:
        return arounds[0](step, *args, **kwargs) if arounds else step(*args, **kwargs)

    optimizer.step = ours = MethodType(call, optimizer)
    try:
        yield
    finally:
        arounds.clear()
        if optimizer.step is ours:
            del optimizer.step
            if before is not None:
                optimizer.step = before


def _updater_of(wrapper: OptimWrapper) -> Updater:
    return Updater(wrapper.optimizer, getattr(wrapper, 'loss_scaler', None))
