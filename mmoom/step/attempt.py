"""Run one recipe, judge it with the other ranks, and let the update through only if it is sound."""

from __future__ import annotations

import traceback
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from mmoom.distributed.peers import LostContact
from mmoom.distributed.replicas import PeerFailed
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.nonfinite.bce import BCEShield
from mmoom.nonfinite.checks import (
    Loss,
    classify_error,
    inspect_backward,
    inspect_forward,
    logged_loss,
)
from mmoom.nonfinite.exceptions import locals_of
from mmoom.oom.explain import explain_out_of_memory
from mmoom.step.context import RunContext
from mmoom.step.recipe import Fault, Outcome, Recipe, Status, Until
from mmoom.step.snapshots import BatchCopy, Gradients
from mmoom.step.work import Work
from mmoom.utils.autograd import flush_failed_backward, release_saved_tensors
from mmoom.utils.forward_state import autocast_dtype
from mmoom.utils.torch_private import never_compile, vetted_autocast
from mmoom.utils.trees import tensors_in


class _PassIsOver(BaseException):
    """Unwinds the framework's step. It is no Exception, so that models don't catch it."""


class Attempt:
    """It is the Gate of its passes. The caller rolls back unless the outcome is `done`."""

    def __init__(
        self,
        context: RunContext,
        work: Work,
        recipe: Recipe,
        gradients: Gradients,
        batch: BatchCopy,
    ) -> None:
        never_compile(Attempt, 'weigh', '_judge')
        self._context = context
        self._work = work
        self._recipe = recipe
        self._gradients = gradients
        self._batch = batch
        self._outcome = Outcome(recipe)
        self._shield = BCEShield()
        self._losses: list[Loss] = []
        self._part = 0
        self._fault: Fault | None = None
        self._settled = False

    def run(self) -> Outcome:
        reduces = self._work.closes_window and self._recipe.until is Until.UPDATE
        with self._context.replicas.attempt(reduces):
            fault = self._run_and_catch()
            # Only now are the exception and its frames' tensors gone.
            if not self._settled:
                flush_failed_backward(self._context.device)
                self._settle(fault)
        self._losses.clear()
        if self._outcome.status is Status.ERROR and not self._recipe.is_ours:
            culprit = self._outcome.culprits[0]
            raise self._context.journal.stop('error', f'rank {culprit.rank} failed: {culprit.text}')
        return self._outcome

    @property
    def holds_gradients(self) -> bool:
        return self._part > 0 and not self._outcome.updated

    @property
    def overflowed(self) -> bool:
        return self._outcome.status is Status.OVERFLOW

    def weigh(self, loss: Tensor, terms: Mapping[str, Any]) -> Tensor:
        self.witness(loss, terms)
        # Backward on NaN can crash: deformable convolutions make addresses of their offsets.
        if self._fault or self._recipe.until is Until.LOSS:
            raise _PassIsOver
        weight = self._losses[-1].weight
        return loss if weight == 1 else loss * weight

    def witness(self, loss: Tensor, terms: Mapping[str, Any]) -> None:
        self._losses.append(Loss(loss, terms, self._recipe.parts[self._part].weight))
        if self._context.checks_finite and self._recipe.until is not Until.LOSS:
            self._outcome.loss, self._fault = inspect_forward(
                self._context, self._losses, self._shield.witnesses
            )

    @contextmanager
    def update(self) -> Iterator[None]:
        if self._outcome.updated:
            raise self._context.journal.stop(
                'unsupported',
                f'{type(self._context.model).__name__} steps its optimizer more than once an '
                "iteration, and a step can't be rolled back. Remove NaNSkipHook and AutoBatchHook.",
            )
        if self._is_last_part:
            self._judge()
        if not self._outcome.done:
            raise _PassIsOver
        self._outcome.updated = True
        self._gradients.release()
        with self._context.around_update():
            yield

    @property
    def _is_last_part(self) -> bool:
        return self._part == len(self._recipe.parts) - 1

    def _run_and_catch(self) -> Fault | None:
        try:
            self._run_passes()
        except PeerFailed as interruption:
            self._release_graphs(interruption)
        except Exception as error:
            if self._settled:
                self._explain_late(error)
                raise
            can_free = self._context.catches_out_of_memory or self._gradients.are_on_device
            fault = classify_error(self._context, error, self._part, retries_out_of_memory=can_free)
            self._release_graphs(error)
            is_for_the_user = fault.status is Status.ERROR and not self._recipe.is_ours
            if is_for_the_user and not self._is_due_to_another_rank(fault):
                raise
            traceback.clear_frames(error.__traceback__)  # in case user code keeps the exception
            return fault
        return None

    def _is_due_to_another_rank(self, fault: Fault) -> bool:
        """Tell the others of an error, if they can still hear. Did a fault of theirs come first?"""
        try:
            self._settle(fault)
        except LostContact:
            raise
        except Exception:
            return False
        return self._context.replicas.was_misled

    def _run_passes(self) -> None:
        context, recipe = self._context, self._recipe
        if self._batch.is_lost:
            raise RuntimeError("The step changed its images in place, so it can't be run again.")
        with ExitStack() as stack:
            if not recipe.is_stock and hasattr(getattr(torch, 'compiler', None), 'set_stance'):
                # Compiled code would miss our wrappers, or be compiled again for each of them.
                stack.enter_context(torch.compiler.set_stance('force_eager'))
            if context.checks_finite:
                stack.enter_context(self._shield.raised())
                self._watch_autocast(stack)
            if recipe.blocks:
                stack.enter_context(context.recomputer.applied(recipe.blocks))
            stack.enter_context(recipe.context())
            stack.enter_context(context.budget.enforced())
            for index, part in enumerate(recipe.parts):
                self._part = index
                is_shared = self._is_last_part and recipe.until is Until.UPDATE
                company = nullcontext() if is_shared else context.replicas.alone()
                with company, part.context(), suppress(_PassIsOver):
                    self._outcome.outputs = self._work.run(part, self)
                if self._fault:
                    break
            if not self._settled:
                self._judge()

    def _watch_autocast(self, stack: ExitStack) -> None:
        def allow() -> bool:
            self._outcome.used_autocast = True
            return not self._recipe.full_precision

        if self._recipe.full_precision:  # the caller may have entered a region already
            stack.enter_context(torch.autocast(self._context.device.type, enabled=False))
        elif autocast_dtype(self._context.device) is not None:
            allow()
        stack.enter_context(vetted_autocast(allow))

    def _judge(self) -> None:
        context, fault = self._context, self._fault
        if self._recipe.until is Until.LOSS:
            self._outcome.loss = float(logged_loss(self._losses, context.device))
        if fault or self._recipe.until is Until.LOSS:  # no backward has freed the graph
            with context.journal.optional("free a failed step's graph"):
                release_saved_tensors(tensors_in(self._losses))
        else:
            context.recomputer.verify()
            context.replicas.require_whole_backward()
            fault = inspect_backward(context) if context.checks_finite else None
        self._settle(fault)

    def _settle(self, fault: Fault | None) -> None:
        self._settled = True
        outcome, recipe, context = self._outcome, self._recipe, self._context
        outcome.status = Status(context.replicas.settle(fault.status if fault else Status.HEALTHY))
        if outcome.status:
            fault = None if context.replicas.was_misled else fault
            faults, autocasts = zip(*context.peers.gather((fault, outcome.used_autocast)))
            outcome.faults, outcome.used_autocast = list(filter(None, faults)), any(autocasts)
        tolerated = Status.OVERFLOW if recipe.accepts_overflow else Status.HEALTHY
        outcome.done = outcome.status <= tolerated and recipe.until is Until.UPDATE
        if outcome.done:
            context.replicas.approve()

    def _release_graphs(self, error: BaseException) -> None:
        with self._context.journal.optional("free a failed step's graph"):
            release_saved_tensors(tensors_in([self._losses, *locals_of(error)]))
        self._losses.clear()

    def _explain_late(self, error: Exception) -> None:
        context = self._context
        if self._outcome.updated and context.catches_out_of_memory and is_out_of_memory(error):
            message = (
                "Memory ran out in the optimizer's step or after it. The weights may be half "
                'updated, so the step is not retried and nothing is saved.'
            )
            with context.journal.optional('explain the error'):
                message += '\n' + explain_out_of_memory(
                    str(error), context.model, context.optimizer, {}
                )
            raise context.journal.stop('oom', message, error=str(error)) from error
