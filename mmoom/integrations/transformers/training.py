"""One call of `Trainer.train`, with its steps, its updates and its log wrapped."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

from torch import Tensor

from mmoom.integrations.pytorch.session import Session
from mmoom.integrations.pytorch.train_step import Optimisation
from mmoom.integrations.transformers import private
from mmoom.integrations.transformers.logged_loss import LoggedLoss
from mmoom.integrations.transformers.train_step import TrainingStep
from mmoom.utils.patching import Interception, wrapped_method


class Training:
    def __init__(self, trainer: Any, session: Session) -> None:
        self.session, self._trainer, self._state = session, trainer, trainer.state
        context, most = session.context, trainer.args.max_grad_norm
        clip = most if most and most > 0 else None
        self._setup = Optimisation(context.model, context.optimizer, context.scaler, clip)
        self._loss = LoggedLoss(trainer.args.device)
        self._stepping, self._unscaling = Interception(), Interception()
        self._has_updated = True
        self._patches, self._stock_log = ExitStack(), trainer.log
        self._patches.enter_context(wrapped_method(trainer, 'training_step', self._training_step))
        self._patches.enter_context(wrapped_method(trainer, 'log', self._log))

    def close(self, error: BaseException | None = None) -> None:
        self._stepping.disarm()
        self._unscaling.disarm()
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
            raise
        if work.closes_window:
            self._await_update(work)
        if loss is not None:
            for logs in work.held_logs():
                self._stock_log(logs)
            session.may_split &= work.ran_backward
            return self._loss.trained(loss, work.closes_window)
        items = args[0] if args else kw.get('num_items_in_batch')
        share = private.share_of_window(self._trainer, inputs, items)
        return self._loss.skipped(share, work.closes_window)

    def _await_update(self, work: TrainingStep) -> None:
        """The Trainer clips and steps next, also if all of the window was skipped."""
        pending, work.pending_update = work.pending_update, None
        optimizer, self._has_updated = self._trainer.optimizer, pending is not None

        def step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._unscaling.disarm()
            if pending is None:
                return private.let_schedule_go_on(optimizer)
            try:
                with self.session.journal.recording_stops(), pending:
                    return method(*args, **kwargs)
            except BaseException as error:
                self.close(error)
                raise

        self._stepping.arm(optimizer, 'step', step)
        if pending is None:  # a GradScaler that has unscaled must also step
            self._unscaling.arm(self._trainer.accelerator, 'unscale_gradients', lambda *_: None)

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kw: Any) -> None:
        if 'loss' in logs and self._trainer.state is self._state:
            self._loss.note_logged()
            logs.update(self.session.step.counters())
            if not self._has_updated:
                logs.pop('grad_norm', None)
            if 'learning_rate' in logs and self.session.logs.lr_scale != 1:
                logs['learning_rate'] *= self.session.logs.lr_scale
        log(logs, *args, **kw)
