"""Run one recipe, judge it with the other ranks, and allow the update only if it is healthy."""

from __future__ import annotations

import operator
import traceback
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Callable, ContextManager, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from mmoom.batch.base import Part
from mmoom.distributed.peers import LostContact, PeerFailed
from mmoom.errors import TrainingStopped
from mmoom.memory.allocation_errors import with_second_try
from mmoom.rollback.step_state import Rollback
from mmoom.step.context import RunContext
from mmoom.step.monitor import Check, Monitor, run_checks, summing, worst_of
from mmoom.step.recipe import Fault, Loss, Outcome, Recipe, Status, Until
from mmoom.utils.autograd import flush_failed_backward, locals_of, release_saved_tensors
from mmoom.utils.patching import entered
from mmoom.utils.tensors import summed
from mmoom.utils.torch_patches import never_compile
from mmoom.utils.trees import tensors_in

_RunPart = Callable[[Part, 'Attempt'], Any]


class PassIsOver(BaseException):
    """Leaves the framework's step early. It is not an Exception, so models don't catch it."""


class Attempt:
    """`Work.run` calls its public methods, which may end the pass with a BaseException."""

    def __init__(
        self, context: RunContext, rollback: Rollback, recipe: Recipe, monitors: Sequence[Monitor]
    ) -> None:
        never_compile(Attempt, 'before_backward', '_judge')
        self._context, self._rollback = context, rollback
        self._recipe, self._monitors = recipe, monitors
        self._outcome = Outcome(recipe)
        self._losses: list[Loss] = []
        self._part = 0
        self._fault: Fault | None = None
        self._has_voted = self.is_settled = False

    def run(self, run_part: _RunPart, closes_window: bool) -> Outcome:
        reduces = closes_window and self._recipe.until is Until.UPDATE
        with self._context.replicas.attempt(reduces):
            fault = self._run_and_catch(run_part)
            # Only now are the exception and its frames' tensors gone.
            if not self._has_voted:
                flush_failed_backward(self._context.device)
                self._vote(fault)
        self._losses.clear()
        if self._outcome.status is Status.ERROR and not self._recipe.is_internal:
            culprit = self._outcome.culprits[0]
            raise self._context.journal.stop('error', f'rank {culprit.rank} failed: {culprit.text}')
        return self._outcome

    def window(self) -> tuple[bool, Status]:
        """After a commit: do gradients wait for an update, and with what fault?"""
        outcome = self._outcome
        return not outcome.updated, Status.HEALTHY if outcome.updated else outcome.status

    @property
    def has_updated(self) -> bool:
        return self._outcome.updated

    @property
    def holds_gradients(self) -> bool:
        """Earlier parts have left their gradients, so they must not be zeroed."""
        return self._part > 0 and not self._outcome.updated

    @property
    def is_healthy(self) -> bool:
        """If not, the update goes ahead with a fault that the GradScaler handles."""
        return self._outcome.status is Status.HEALTHY

    def before_backward(self, loss: Tensor, terms: Mapping[str, Any]) -> Tensor:
        """Return the loss to run backward on."""
        self._refuse_after_update('runs backward after its update')
        if len(self._losses) > self._part and not self._context.has_several_optimizers:
            # Adversarial training moves weights for its second pass, and then moves them back.
            with_second_try(self._rollback.look_for_changes)
        self.note_loss(loss, terms)
        # Backward on bad values can crash: deformable convolutions use their offsets as addresses.
        if self._fault or self._recipe.until is Until.LOSS:
            raise PassIsOver
        weight = self._losses[-1].weight
        loss = loss if weight == 1 else loss * weight
        self._context.replicas.before_backward(loss)
        return loss

    @torch.no_grad()
    def note_loss(self, loss: Tensor, terms: Mapping[str, Any]) -> None:
        """Use it instead of `before_backward` if the step may not have run backward."""
        self._losses.append(Loss(loss, terms, self._recipe.parts[self._part].weight))
        monitors = () if self._recipe.until is Until.LOSS else self._monitors

        def check() -> Fault | None:
            checks = [check for one in monitors if (check := one.after_forward(self._losses))]
            return run_checks([self._loss_reader(), *checks]) if checks else None

        self._fault = with_second_try(check)

    def update(self) -> ContextManager[Any]:
        """Surround clipping and the optimizer's step with it."""
        self.approve_update()
        return entered([monitor.around_update() for monitor in self._monitors])

    def approve_update(self) -> None:
        """For a `Work` that `updates_later`, in place of `update`."""
        self._refuse_after_update('steps its optimizer more than once an iteration')
        if self._is_last_part:
            self._judge()
        if not self._outcome.done:
            raise PassIsOver
        self._outcome.updated = True
        self._rollback.release()

    def update_with_closure(self, step: Callable[[], Any]) -> None:
        """For an optimizer that runs the passes itself, as LBFGS does. It is judged afterwards."""
        self._refuse_after_update('steps its optimizer more than once an iteration')
        if self._context.peers.size > 1 or len(self._recipe.parts) > 1:
            raise TrainingStopped(
                f'{type(self._context.optimizer).__name__} is stepped with a closure, so mmoom can '
                'neither split its batch nor guard it on several processes.'
            )
        with_second_try(self._rollback.save_optimizer)
        step()
        with self.update():
            pass

    def note_zero_grad(self) -> None:
        if self._outcome.updated:
            self._context.state.note_zero_grad()

    def _refuse_after_update(self, what: str) -> None:
        if self._outcome.updated:
            journal, name = self._context.journal, type(self._context.model).__name__
            ours = "mmoom's hooks. Only MemoryLeakHook can stay" if journal.has_config else 'mmoom'
            message = f"{name} {what}, and a step can't be rolled back. Remove {ours}."
            raise journal.stop('unsupported', message)

    @property
    def _is_last_part(self) -> bool:
        return self._part == len(self._recipe.parts) - 1

    def _run_and_catch(self, run_part: _RunPart) -> Fault | None:
        try:
            self._run_passes(run_part)
        except PeerFailed as interruption:
            self._release_graphs(interruption)
        except Exception as error:
            if self._has_voted:  # too late for a rollback
                raise
            fault = self._fault_behind(error)
            self._release_graphs(error)
            is_for_the_user = fault.status is Status.ERROR and not self._recipe.is_internal
            if is_for_the_user and not self._is_due_to_another_rank(fault):
                raise
            traceback.clear_frames(error.__traceback__)  # in case user code keeps the exception
            return fault
        return None

    def _fault_behind(self, error: Exception) -> Fault:
        fault = worst_of([one.on_error(error) for one in self._monitors]) or Fault(Status.ERROR)
        # A bare assert has no message, so its line of code is used.
        message = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        return fault._replace(text=fault.text or f'{type(error).__name__}: {message}')

    def _is_due_to_another_rank(self, fault: Fault) -> bool:
        """Tell the others of an error, if they can still hear. Did a fault of theirs come first?"""
        try:
            self._vote(fault)
        except LostContact:
            raise
        except Exception:
            return False
        return self._context.replicas.was_misled

    def _run_passes(self, run_part: _RunPart) -> None:
        recipe = self._recipe
        if self._rollback.batch.is_lost:
            raise TrainingStopped(
                "The step changed its images in place, so it can't be run again. No earlier step "
                'did that, so mmoom kept no copy. Let the model change a copy of them.'
            )
        with_second_try(self._rollback.before_attempt)
        self._context.replicas.before_passes()
        with ExitStack() as stack:
            if not recipe.is_stock and hasattr(getattr(torch, 'compiler', None), 'set_stance'):
                # Compiled code would miss our wrappers, or be compiled again for each of them.
                stack.enter_context(torch.compiler.set_stance('force_eager'))
            for context in (*(one.around_passes for one in self._monitors), *recipe.contexts):
                stack.enter_context(context())
            for index, part in enumerate(recipe.parts):
                self._part = index
                averages = self._is_last_part and recipe.until is Until.UPDATE
                ranks = nullcontext() if averages else self._context.replicas.alone()
                with ranks, part.context(), suppress(PassIsOver):
                    self._outcome.outputs = run_part(part, self)
                if self._fault:
                    break
            if not self._has_voted:
                self._judge()

    def _loss_reader(self) -> Check:
        """Reads the batch's loss as the log shows it, so not divided for accumulation."""
        device, weights = self._context.device, [loss.weight for loss in self._losses]
        logged = [summed(terms.get('loss', total), device) for total, terms, _ in self._losses]

        def note(values: list[float]) -> None:
            self._outcome.loss = float(sum(map(operator.mul, values, weights)))

        return Check(logged, note)

    def _terms_reader(self) -> Check:
        terms = [(loss.summands, loss.weight) for loss in self._losses]
        return summing(terms, self._context.device, self._outcome.terms)

    def _judge(self) -> None:
        self._context.replicas.after_passes()
        fault = self._fault
        if self._recipe.until is Until.LOSS:
            with_second_try(lambda: run_checks([self._loss_reader(), self._terms_reader()]))
        if fault or self._recipe.until is Until.LOSS:  # no backward has freed the graph
            self._release_saved_tensors()
            with_second_try(self._rollback.look_for_changes)
        else:
            self._context.replicas.require_whole_backward()
            fault = with_second_try(self._check_after_backward)
        self._vote(fault)

    @torch.no_grad()
    def _check_after_backward(self) -> Fault | None:
        self._rollback.look_for_changes()
        return run_checks([check for one in self._monitors if (check := one.after_backward())])

    def _vote(self, fault: Fault | None) -> None:
        self._has_voted = True
        outcome, recipe, replicas = self._outcome, self._recipe, self._context.replicas
        outcome.status = Status(replicas.settle(fault.status if fault else Status.HEALTHY))
        self.is_settled = True
        if outcome.status:
            own = None if replicas.was_misled else fault
            own = own and own._replace(rank=replicas.peers.rank, part=self._part)
            outcome.faults = list(filter(None, replicas.peers.gather(own)))
        outcome.done = outcome.status <= recipe.tolerated and recipe.until is Until.UPDATE
        if outcome.done:
            replicas.approve()

    def _release_graphs(self, error: BaseException) -> None:
        self._release_saved_tensors(locals_of(error))
        self._losses.clear()

    def _release_saved_tensors(self, also_behind: Iterable[Any] = ()) -> None:
        """Old torch is slow to refuse those that hooks hold, or that backward has freed."""
        if self._recipe.packs_saved_tensors:
            return
        with self._context.journal.optional("free a failed step's graph"):
            tensors = tensors_in([self._losses[self._part :], *also_behind])
            release_saved_tensors(tensors, self._rollback.batch.tensors)
