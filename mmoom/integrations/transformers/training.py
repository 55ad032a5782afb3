"""One call of `Trainer.train`, with its steps, its updates and its log wrapped."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable, ContextManager

from torch import Tensor

from mmoom.errors import TrainingStopped
from mmoom.integrations.pytorch.session import Session
from mmoom.integrations.pytorch.train_step import Optimisation
from mmoom.integrations.transformers import private
from mmoom.integrations.transformers.logged_loss import LoggedLoss
from mmoom.integrations.transformers.own_attributes import StepCounters
from mmoom.integrations.transformers.train_step import TrainingStep
from mmoom.utils.patching import Interception, wrapped_method


class Training:
    def __init__(self, trainer: Any, session: Session) -> None:
        self.session, self._trainer, self._state = session, trainer, trainer.state
        context, most = session.context, trainer.args.max_grad_norm
        clip = most if most and most > 0 else None
        self._setup = Optimisation(context.model, context.optimizer, context.scaler, clip)
        losses = (entry['loss'] for entry in reversed(trainer.state.log_history) if 'loss' in entry)
        self._loss = LoggedLoss(float(next(losses, 0)), trainer.args.device)
        self._counters, self._update = StepCounters(trainer), ExitStack()
        self._has_updated = True
        self._patches, self._stock_log = ExitStack(), trainer.log
        self._patches.enter_context(wrapped_method(trainer, 'training_step', self._training_step))
        self._patches.enter_context(wrapped_method(trainer, 'log', self._log))

    def close(self, error: BaseException | None = None) -> None:
        self._update.close()
        self._patches.close()
        self.session.close(error)

    def _training_step(
        self, training_step: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Tensor:
        # No callback hears of an error between steps. Each `train` has a state of its own.
        if self._trainer.state is not self._state:
            self.close()
            return training_step(model, inputs, *args, **kw)
        session = self.session
        try:
            with session.iteration():
                work = TrainingStep(
                    self._trainer,
                    self._setup,
                    lambda part: training_step(model, part, *args, **kw),
                    session.batch([inputs], {}),
                )
                loss = session.step(work)
        except BaseException as error:
            self.close(error)
            is_short = isinstance(error, TrainingStopped) and error.kind == 'oom'
            if is_short and self._trainer.args.auto_find_batch_size:  # it goes by these words
                raise RuntimeError(f'The step ran out of memory. {error}') from error
            raise
        if work.closes_window:
            self._await_update(work)
        if loss is not None:
            work.release_logs(self._stock_log)
            self._counters.note_trained(work.own_attributes)
            session.may_split &= work.ran_backward
            return self._loss.trained(loss, work.closes_window)
        self._counters.note_skipped()
        items = args[0] if args else kw.get('num_items_in_batch')
        share = private.share_of_window(self._trainer, inputs, items)
        return self._loss.skipped(share, work.closes_window)

    def _await_update(self, work: TrainingStep) -> None:
        """The Trainer clips and steps next, also if all of the window was skipped."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        pending, work.pending_update = work.pending_update, None
        self._has_updated = pending is not None
        self._update.close()
        if pending is not None:
            self._intercept(trainer.optimizer, 'step', functools.partial(self._step, pending))
            return
        private.let_schedule_go_on(trainer.optimizer)
        self._intercept(trainer.optimizer, 'step', lambda *_: unscaling.disarm())
        # A GradScaler that has unscaled must also step.
        unscaling = self._intercept(trainer.accelerator, 'unscale_gradients', lambda *_: None)
        for event in ('on_pre_optimizer_step', 'on_optimizer_step'):
            self._intercept(handler, event, lambda *_: trainer.control)

    def _intercept(self, owner: Any, name: str, around: Callable[..., Any]) -> Interception:
        interception = Interception()
        interception.arm(owner, name, around)
        self._update.callback(interception.disarm)
        return interception

    def _step(self, pending: ContextManager[None], step: Callable[..., Any], *args: Any) -> Any:
        try:
            with self.session.journal.recording_stops(), pending:
                return step(*args)
        except BaseException as error:
            self.close(error)
            raise

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kw: Any) -> None:
        if 'loss' in logs and self._trainer.state is self._state:
            if (total := self._loss.note_logged(logs['loss'])) is not None:
                private.set_sum_of_logged_losses(self._trainer, total)
            logs.update(self.session.step.counters())
            if not self._has_updated:
                logs.pop('grad_norm', None)
            if 'learning_rate' in logs and self.session.logs.lr_scale != 1:
                logs['learning_rate'] *= self.session.logs.lr_scale
        log(logs, *args, **kw)
