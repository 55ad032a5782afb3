"""An attempt in which several optimizers step. Until its end, each update can be undone."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import with_second_try
from mmoom.rollback.optimizers import Updater
from mmoom.step.attempt import Attempt, PassIsOver
from mmoom.step.monitor import run_checks, worst_of
from mmoom.step.recipe import Fault, Outcome, Status, Until
from mmoom.utils.autograd import release_saved_tensors
from mmoom.utils.patching import entered, patched
from mmoom.utils.torch_patches import never_compile


class StagedAttempt(Attempt):
    """`Work.run` hands it each backward and each update, and never runs a batch in parts.

    A recipe that ends at the loss runs all the forward passes, and nothing else. Any other makes
    the updates too, since later passes use them.
    """

    _overflow: Fault | None = None  # the GradScaler has dropped an update
    _holds_overflow = False

    def run(self, run_part: Any, closes_window: bool) -> Outcome:
        never_compile(StagedAttempt, 'backward', '_check_before_update')
        with self._without_penalties():
            outcome = super().run(run_part, closes_window=True)
        if outcome.done and (updates := self._rollback.updates):
            self._context.state.yet_to_step -= updates.stepped.keys()
            outcome.updated = bool(updates.stepped)
            self._rollback.release()
        return outcome

    def window(self) -> tuple[bool, Status]:
        """Each optimizer has a window of its own, and a skipped batch closes none of them."""
        may_hold = self._outcome.status is Status.OVERFLOW
        holds = may_hold and self._context.peers.highest(self._holds_overflow)[0]
        return False, Status.OVERFLOW if holds else Status.HEALTHY

    def backward(
        self, loss: Tensor, terms: Mapping[str, Any], run: Callable[[Tensor], Any]
    ) -> None:
        self.note_loss(loss, terms)
        if self._fault:
            raise PassIsOver
        weight = self._losses[-1].weight
        if self._recipe.until is Until.LOSS:
            release_saved_tensors([loss], self._rollback.batch.tensors)
        else:
            run(loss if weight == 1 else loss * weight)
        self._losses[-1] = self._losses[-1]._replace(total=loss.detach())

    def step(self, updater: Updater, run: Callable[[bool], Any]) -> Any:
        """`run` clips and steps. It is told whether the gradients are finite."""
        if self._recipe.until is Until.LOSS:
            return None
        fault = with_second_try(lambda: self._check_before_update(updater))
        if fault and fault.status > self._recipe.tolerated:
            self._fault = fault
            raise PassIsOver
        self._overflow = self._overflow or fault
        self._rollback.before_update(updater.optimizer)
        with entered([monitor.around_update() for monitor in self._monitors]):
            return run(fault is None)

    @torch.no_grad()
    def _check_before_update(self, updater: Updater) -> Fault | None:
        return run_checks(
            [check for one in self._monitors if (check := one.before_update(updater))]
        )

    def _check_after_backward(self) -> Fault | None:
        """Gradients that wait for a later update would spoil every step until then."""
        fault = super()._check_after_backward()
        self._holds_overflow = fault is not None
        return worst_of([fault, self._overflow])

    @contextmanager
    def _without_penalties(self) -> Iterator[None]:
        """A gradient penalty runs a backward of its own, for which a profile keeps no tensors."""

        def ones(outputs: Any, inputs: Any, *_: Any, **__: Any) -> tuple[Tensor, ...]:
            return tuple(map(torch.ones_like, [inputs] if isinstance(inputs, Tensor) else inputs))

        is_forward_only = self._recipe.until is Until.LOSS
        with entered([patched(torch.autograd, 'grad', ones)] * is_forward_only):
            yield
