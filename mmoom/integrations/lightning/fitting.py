"""One call of `Trainer.fit`, with each batch's closure replaced by the guarded step."""

from __future__ import annotations

import functools
from contextlib import ExitStack, suppress
from typing import Any, Callable

import torch
from torch import Tensor

from mmoom.integrations.lightning import private
from mmoom.integrations.lightning.skipped_outputs import (
    SkippedOutputs,
    leave_hooks_that_need_outputs,
)
from mmoom.integrations.lightning.train_step import TrainingStep
from mmoom.integrations.pytorch.callback import refuse
from mmoom.integrations.pytorch.session import Session
from mmoom.utils.patching import patched, wrapped_method

_HOOKS_IN_A_STEP = (
    'on_before_zero_grad',
    'on_before_backward',
    'on_after_backward',
    'on_before_optimizer_step',
)


class _NothingToApply(BaseException):
    """Leaves `optimizer_step`, when all of a window was skipped."""


class Fitting:
    def __init__(self, trainer: Any, callback: Any, session: Session) -> None:
        self.session, self.optimizer = session, trainer.optimizers[0]
        self._trainer, self._callback, module = trainer, callback, trainer.lightning_module
        self._listeners = list(filter(_runs_inside_a_step, trainer.callbacks))
        # These often change only in some steps, so the first steps don't show it.
        self._counting = [module, *filter(_is_a_metric, module.modules())]
        self._reported = session.step.counters()
        self._update, self._batch_end, self._patch = ExitStack(), ExitStack(), ExitStack()
        self._patch.enter_context(wrapped_method(private.loop_of(trainer), 'run', self._run))

    def close(self, error: BaseException | None = None) -> None:
        self._batch_end.close()
        self._patch.close()
        self.session.close(error)

    def _run(self, run: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        trainer, module = self._trainer, self._trainer.lightning_module
        self._batch_end.close()
        if self._callback not in trainer.callbacks:  # a tuner's probes must fail where they would
            return run(optimizer, batch_idx, kwargs)
        passes = private.passes_of(trainer, optimizer, batch_idx)
        closure = _Closure(functools.partial(self._step, passes, kwargs), trainer, optimizer)
        closures = patched(private.loop_of(trainer), private.MAKE_CLOSURE, lambda *_: closure)
        updates = wrapped_method(module, 'optimizer_step', self._optimizer_step)
        with self.session.iteration(), closures, updates:
            outputs = run(optimizer, batch_idx, kwargs)
        with self.session.journal.optional("send mmoom's counters to the loggers"):
            self._report_counters()
        if not closure.was_skipped:
            return outputs
        leave_hooks_that_need_outputs([*trainer.callbacks, module], self._batch_end)
        for schedule in trainer.lr_scheduler_configs:  # the value that it follows may be missing
            self._batch_end.enter_context(patched(schedule, 'strict', False))
        return SkippedOutputs()

    def _optimizer_step(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The closure is called from inside this hook, and the update begins when it returns."""
        with suppress(_NothingToApply), self._update:
            hook(*args, **kwargs)

    @torch.enable_grad()
    def _step(self, passes: private.Passes, arguments: Any) -> Any:
        """Lightning's result for the batch, or None if it was skipped."""
        work = TrainingStep(
            self._trainer, passes, arguments, self.session, self._listeners, self._counting
        )
        result = self.session.step(work)
        work.finish(was_skipped=result is None)
        pending, work.pending_update = work.pending_update, None
        if pending is not None:
            self._update.enter_context(pending)
        return result

    def _report_counters(self) -> None:
        counters = self.session.step.counters()
        if counters != self._reported:
            self._reported = counters
            named = {f'mmoom/{name}': count for name, count in counters.items()}
            for logger in self._trainer.loggers:
                logger.log_metrics(named, step=private.logging_step(self._trainer))


class _Closure:
    """It stands in for Lightning's own."""

    def __init__(self, step: Callable[[], Any], trainer: Any, optimizer: Any) -> None:
        self.was_skipped = self._has_run = False
        self._step, self._trainer, self._optimizer = step, trainer, optimizer
        self._result: Any = None

    def __call__(self, *_: Any, **__: Any) -> Tensor | None:
        if self._has_run:
            refuse(f'{type(self._optimizer).__name__}, whose step runs a batch more than once')
        self._has_run = True
        self._result = self._step()
        if self._result is not None:
            return self._result.loss
        self.was_skipped, self._result = True, private.result_of(self._trainer, None, {})
        if not private.closes_window(self._trainer):
            return None
        groups = self._optimizer.param_groups
        if all(one.grad is None for group in groups for one in group['params']):
            raise _NothingToApply
        return torch.zeros(())  # after None, a GradScaler would drop the window's other batches

    def consume_result(self) -> Any:
        if not self._has_run:
            refuse("an optimizer_step that doesn't call its closure")
        result, self._result = self._result, None
        return result


def _runs_inside_a_step(callback: Any) -> bool:
    hooks = {name: getattr(callback, name) for name in _HOOKS_IN_A_STEP}
    return any(
        getattr(one, '__qualname__', '') != f'Callback.{name}' for name, one in hooks.items()
    )


def _is_a_metric(module: Any) -> bool:
    return any(kind.__module__ == 'torchmetrics.metric' for kind in type(module).__mro__)
