"""Guard."""

from __future__ import annotations

import inspect
import os
from types import FrameType
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmoom.integrations.pytorch.prepared import Windows, needs_closure, scaler_for, unprepared
from mmoom.integrations.pytorch.session import Session
from mmoom.integrations.pytorch.settings import Settings
from mmoom.integrations.pytorch.train_step import LossStep, Optimisation
from mmoom.memory.allocation_errors import with_second_try
from mmoom.nonfinite.policy import SkipOptions


class Guard:
    """The hooks' protection for a hand-written training loop. Every rank builds one.

    Args:
        model: On its device, and in DataParallel or DistributedDataParallel if you use them.
        optimizer: Its step must need no closure. If accelerate has prepared it, Guard uses its
            GradScaler, and follows the windows of `accelerator.accumulate`.
        scaler: A GradScaler, if you use one.
        accumulate: The number of batches per update. Each loss is divided by it.
        clip_grad_norm: Clip the gradients to this norm before each update.
        log_dir: Events go to its folder `mmoom`, for `mmoom report`.
        max_consecutive, max_share: As in NaNSkipHook.
        memory_limit, exact_only: As in AutoBatchHook.
        stop_on_leak: As in MemoryLeakHook.
        divergence: Skip spikes, and rewind a run that diverges, as DivergenceHook does.
        ema: A module with an average of the weights, which is rewound with them.

    Attributes:
        skipped: Whether the last batch was skipped.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        scaler: Any = None,
        accumulate: int = 1,
        clip_grad_norm: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        max_consecutive: int = SkipOptions.max_consecutive,
        max_share: float | None = SkipOptions.max_share,
        memory_limit: str | int | None = None,
        exact_only: bool = False,
        stop_on_leak: bool = False,
        divergence: bool = False,
        ema: nn.Module | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not hasattr(optimizer, 'param_groups'):
            raise TypeError('Guard takes a torch.nn.Module, then its optimizer.')
        outer, optimizer, scaler = optimizer, unprepared(optimizer), scaler_for(optimizer, scaler)
        if needs_closure(optimizer):
            raise TypeError(
                f"Guard can't use {type(optimizer).__name__}, whose step needs a closure."
            )
        if type(accumulate) is not int or accumulate < 1:
            raise ValueError(f'accumulate must be a whole number from 1 up, not {accumulate!r}.')
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError(f'clip_grad_norm must be above 0, or None, not {clip_grad_norm!r}.')
        settings = Settings(
            log_dir,
            max_consecutive,
            max_share,
            memory_limit,
            exact_only,
            stop_on_leak,
            divergence,
            ema,
        )

        self.skipped = False
        self._setup = Optimisation(model, outer, scaler, clip_grad_norm)
        self._windows = Windows(outer, accumulate)
        self._session = Session(settings, model, optimizer, scaler, self._roots)
        self._caller: FrameType | None = None
        self._last_loss = torch.zeros((), device=self._session.context.device)
        self._session.context.drop_gradients()

    def step(self, compute_loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        """Run `compute_loss(*args, **kwargs)`, backward and, when it is due, the update.

        `compute_loss` may be called several times, and with a part of the batch. It returns a
        loss, or a dict of losses to sum.

        Returns:
            The loss, detached. After a skip it is the last good loss, so that sums stay finite.
        """
        self._caller = getattr(inspect.currentframe(), 'f_back', None)
        try:
            with self._session.iteration():
                self._caller = None
                return self._run(compute_loss, args, kwargs)
        finally:
            self._caller = None

    def _run(self, compute_loss: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        session, index = self._session, self._session.journal.iteration - 1
        batch = session.batch(args, kwargs)
        work = LossStep(self._setup, compute_loss, batch, *self._windows.place_of(index))
        try:
            loss = session.step(work)
        except BaseException:
            # A step that was undone isn't counted.
            session.journal.iteration = index + work.has_updated
            raise
        self.skipped = loss is None
        self._last_loss = self._last_loss if loss is None else loss
        try:
            return with_second_try(self._last_loss.clone)
        except Exception as error:
            session.step.stop_if_out_of_memory(error)
            raise

    def summarise(self) -> None:
        """Log what the faults cost, and what to do next. All ranks call it, after the last step."""
        self._session.run.summarise()

    def state_dict(self) -> dict[str, Any]:
        """Counters and plans, as plain data to keep in your checkpoint."""
        return self._session.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._session.load_state_dict(state)

    def _roots(self) -> dict[str, Any]:
        variables = dict(self._caller.f_locals) if self._caller else {}
        others = {name: value for name, value in variables.items() if value is not self}
        return {'model': self._setup.model, 'optimizer': self._setup.optimizer, **others}
