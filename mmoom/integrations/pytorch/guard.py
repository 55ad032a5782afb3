"""Guard."""

from __future__ import annotations

import inspect
import logging
import os
import sys
from multiprocessing import util
from pathlib import Path
from types import FrameType
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmoom.distributed.group import current_peers
from mmoom.divergence.policy import DivergenceOptions
from mmoom.events.journal import Journal
from mmoom.guarded_run import GuardedRun, Trainer
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.integrations.pytorch.prepared import Windows, scaler_for, unprepared
from mmoom.integrations.pytorch.train_step import LossStep, Optimisation
from mmoom.leaks.watch import LeakOptions
from mmoom.memory.allocation_errors import with_second_try
from mmoom.memory.process import trim_forked_workers
from mmoom.nonfinite.policy import SkipOptions
from mmoom.oom.policy import OOMOptions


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
        closure = inspect.signature(optimizer.step).parameters.get('closure')
        if closure is not None and closure.default is closure.empty:
            raise TypeError(
                f"Guard can't use {type(optimizer).__name__}, whose step needs a closure."
            )
        if type(accumulate) is not int or accumulate < 1:
            raise ValueError(f'accumulate must be a whole number from 1 up, not {accumulate!r}.')
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError(f'clip_grad_norm must be above 0, or None, not {clip_grad_norm!r}.')
        if not isinstance(divergence, bool):
            raise ValueError(f'divergence must be True or False, not {divergence!r}.')
        if not (ema is None or isinstance(ema, nn.Module)):
            raise TypeError(f'ema must be a torch.nn.Module, not a {type(ema).__name__}.')
        options: list[Any] = [OOMOptions(memory_limit, exact_only), LeakOptions(stop_on_leak)]
        options += [SkipOptions(max_consecutive, max_share), *[DivergenceOptions()] * divergence]

        self.skipped = False
        self._setup = Optimisation(model, outer, scaler, Windows(outer, accumulate), clip_grad_norm)
        peers = current_peers()
        folder = None if log_dir is None else Path(log_dir) / 'mmoom'
        self._journal = Journal(logging.getLogger('mmoom'), folder, peers.rank)
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        trainer = Trainer(inner, model, optimizer, self._journal, peers, self._roots, scaler=scaler)
        trainer.averages = [] if ema is None else [ema]
        self._guarded = GuardedRun(trainer, {type(one): one for one in options})
        assert self._guarded.step is not None
        self._step, context = self._guarded.step, self._guarded.step.context
        self._caller: FrameType | None = None
        self._last_loss = torch.zeros((), device=context.device)
        self._may_split = True
        context.drop_gradients()
        trim_forked_workers()
        if folder is not None:
            _record_end_of(self, self._journal)

    def step(self, compute_loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        """Run `compute_loss(*args, **kwargs)`, backward and, when it is due, the update.

        `compute_loss` may be called several times, and with a part of the batch. It returns a
        loss, or a dict of losses to sum.

        Returns:
            The loss, detached. After a skip it is the last good loss, so that sums stay finite.
        """
        if not self._journal.is_running:
            self._journal.note_start(has_config=False)
        self._caller = getattr(inspect.currentframe(), 'f_back', None)
        try:
            with self._journal.recording_stops():
                return self._run(compute_loss, args, kwargs)
        except BaseException as error:
            self._journal.note_end(error)  # unless the loop goes on
            raise

    def _run(self, compute_loss: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        index = self._journal.iteration
        self._journal.iteration += 1
        try:
            self._guarded.before_step()
        finally:
            self._caller = None

        batch = Arguments(args, kwargs, self._may_split)
        # After one batch with an unknown layout, stop splitting: later ones could be misread.
        self._may_split = batch.has_known_shapes
        work = LossStep(self._setup, compute_loss, batch, index)
        try:
            loss = self._step(work)
        except BaseException:
            # A step that was undone isn't counted.
            self._journal.iteration = index + work.has_updated
            raise
        self.skipped = loss is None
        self._last_loss = self._last_loss if loss is None else loss
        try:
            return with_second_try(self._last_loss.clone)
        except Exception as error:
            self._step.stop_if_out_of_memory(error)
            raise

    def summarise(self) -> None:
        """Log what the faults cost, and what to do next. All ranks call it, after the last step."""
        self._guarded.summarise()

    def state_dict(self) -> dict[str, Any]:
        """Counters and plans, as plain data to keep in your checkpoint."""
        return dict(self._step.state_dict(), iteration=self._journal.iteration)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step.load_state_dict(state)
        self._journal.iteration = state.get('iteration', 0)

    def _roots(self) -> dict[str, Any]:
        variables = dict(self._caller.f_locals) if self._caller else {}
        others = {name: value for name, value in variables.items() if value is not self}
        return {'model': self._setup.model, 'optimizer': self._setup.optimizer, **others}


def _record_end_of(guard: object, journal: Journal) -> None:
    """A hand-written loop doesn't say how it ended, so its Guard's own end stands in.

    Unlike `atexit`, this finalizer also runs in a process that `multiprocessing` started.
    """
    util.Finalize(guard, _end, (journal, id(_last_uncaught())), exitpriority=0)


def _end(journal: Journal, earlier_error: int) -> None:
    if journal.is_running and journal.has_file():  # a folder that was removed stays so
        # A notebook keeps its last error, also one from before the Guard.
        uncaught = None if id(_last_uncaught()) == earlier_error else _last_uncaught()
        error = (sys.exc_info()[1] or uncaught) if util.is_exiting() else None
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        journal.note_end(None if is_clean_exit else error, is_seen=False)


def _last_uncaught() -> BaseException | None:
    return getattr(sys, 'last_value', None)
