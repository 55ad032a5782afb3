"""Run a `train_step` that is given an OptimWrapperDict as one guarded pass."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any, Callable, Iterable, Iterator, Sequence

from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from mmoom.batch.base import Part
from mmoom.integrations.mmengine.train_step import (
    ModelStep,
    SkippedOutputs,
    logging_norm,
    recording_terms,
)
from mmoom.rollback.forward_state import Attributes
from mmoom.rollback.objects import reachable
from mmoom.rollback.optimizers import Updater
from mmoom.step.attempt import Attempt
from mmoom.step.staged_attempt import StagedAttempt
from mmoom.utils.patching import patched


def updaters_of(wrappers: Iterable[OptimWrapper]) -> list[Updater]:
    return list(map(_updater_of, wrappers))


@dataclass(eq=False)
class StagedStep(ModelStep):
    """A skipped batch counts for no wrapper, so each of them still gets whole windows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.closes_window = False
        self._wrappers = list(dict.fromkeys(self.wrapper.values()))
        self._counts = Attributes([*self._wrappers, *self._own_schedulers()])

    def run(self, part: Part, attempt: Attempt) -> Any:
        assert isinstance(attempt, StagedAttempt)
        self.note_scalars()
        gates = _Gates(attempt)
        with gates.around(self.unwrapped, self._wrappers), self.batch.serving(part, None) as data:
            return self.train_step(data, optim_wrapper=self.wrapper)

    def forget(self) -> None:
        super().forget()
        self._counts.restore()

    def update(self, is_healthy: bool) -> None:
        raise NotImplementedError("Only the model's train_step knows when its optimizers step.")

    def skip(self) -> Any:
        return SkippedOutputs()

    def _own_schedulers(self) -> list[Any]:
        """Those that the model keeps, and steps itself. One may hold others."""
        targets = {id(one) for wrapper in self._wrappers for one in (wrapper, wrapper.optimizer)}
        found: dict[int, Any] = {}
        owners = [self.unwrapped]
        for owner in owners:
            for one in reachable(vars(owner).values(), stop_at={*targets, *found}):
                if type(one).__dictoffset__ and id(vars(one).get('optimizer')) in targets:
                    found[id(one)] = one
                    owners.append(one)
        return list(found.values())


class _Gates:
    """Hand each backward and update to the attempt, also those that bypass the wrappers."""

    def __init__(self, attempt: StagedAttempt) -> None:
        self._attempt = attempt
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
            with logging_norm(wrapper, is_finite):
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
