"""Lead a resumed loop to the place where the run stopped.

The hooks see that epoch start again, and each earlier one at which they switched a pipeline. What
was done is passed over. So the loop itself decides whether a validation is due.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager
from itertools import dropwhile
from typing import Any, Callable, Iterator

import torch
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmoom.integrations.mmengine.private import go_on_with, set_place
from mmoom.integrations.mmengine.resume.progress import EPOCH, STEP, VALIDATION, Progress
from mmoom.integrations.mmengine.resume.state import Stored
from mmoom.integrations.mmengine.run_length import correct_max_iters
from mmoom.integrations.mmengine.runner import averages_of, wrappers_of
from mmoom.resume.batches import Batches
from mmoom.utils.patching import wrapped_method


class CatchUp:
    """`restore` puts the state back. It returns the loop's iterator, if that can be taken up."""

    def __init__(
        self,
        runner: Runner,
        progress: Progress,
        stored: Stored,
        restore: Callable[[], Batches | None],
        cleanup: ExitStack,
    ) -> None:
        self._runner, self._progress, self._restore = runner, progress, restore
        self._place, self._pass_number = stored.place, stored.pass_number
        self._later_hooks, self._metrics = stored.later_hooks, stored.metrics
        self._switches = [epoch for epoch in stored.switch_epochs if epoch < stored.place.epoch]
        self._max_iters = stored.max_iters
        self._loop: Any = runner.train_loop
        self._has_begun = self._is_in_first_epoch = self._passes_over_validation = False
        self._first_index = self._batches_to_drop = 0
        self._iterator: Any = None
        set_place(self._loop, self._place.iteration, self._place.epoch)
        cleanup.enter_context(wrapped_method(runner, 'call_hook', self._call_hook))
        step = self._step_of_epoch if progress.by_epoch else self._step
        cleanup.enter_context(wrapped_method(self._loop, 'run_iter', step))
        if runner.val_loop is not None:
            cleanup.enter_context(wrapped_method(runner.val_loop, 'run', self._validate))

    def _call_hook(self, call_hook: Callable[..., None], fn_name: str, **arguments: Any) -> None:
        is_loops = self._progress.is_between_steps
        if is_loops and fn_name == 'before_train_epoch' and not self._has_begun:
            self._has_begun = True
            with _weights_kept(self._runner):
                for epoch in (*self._switches, self._place.epoch):
                    set_place(self._loop, self._place.iteration, epoch)
                    call_hook(fn_name, **arguments)
            self._begin()
            return
        if is_loops and fn_name == 'before_train_epoch':
            self._passes_over_validation = False
        if is_loops and fn_name == EPOCH and self._is_in_first_epoch:
            self._is_in_first_epoch, self._first_index, self._batches_to_drop = False, 0, 0
            if self._place.reached != STEP:
                self._finish_stage(EPOCH)
                return
        call_hook(fn_name, **arguments)

    def _begin(self) -> None:
        place, loop, batches = self._place, self._loop, self._restore()
        self._progress.place = copy.copy(place)
        self._passes_over_validation = place.reached == VALIDATION
        if self._progress.by_epoch:
            self._is_in_first_epoch = True
            if self._max_iters != loop.max_iters:
                in_pass = place.batches if batches is None else batches.next_number
                correct_max_iters(
                    self._runner, in_pass if place.reached == STEP else len(loop.dataloader)
                )
            if place.reached != STEP:
                loop.dataloader = _OnePass(loop, iter(()))
            elif batches is not None:
                loop.dataloader, self._first_index = _OnePass(loop, batches), batches.next_number
            else:
                self._batches_to_drop = place.batches
            return
        self._passes_over_validation |= place.reached == EPOCH
        if batches is not None:
            go_on_with(loop, batches, self._pass_number)
        else:
            for _ in range(place.iteration):
                next(loop.dataloader_iterator)
        # At iteration 0 the loop loads no earlier batches. One empty turn then brings it back.
        self._iterator, loop.dataloader_iterator = loop.dataloader_iterator, iter([None])
        set_place(loop, 0, place.epoch)

    def _step_of_epoch(
        self, run_iter: Callable[..., Any], idx: int, *args: Any, **more: Any
    ) -> Any:
        if idx < self._batches_to_drop:
            return None
        return run_iter(idx + self._first_index, *args, **more)

    def _step(self, run_iter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._iterator is None:
            self._passes_over_validation = False
            return run_iter(*args, **kwargs)
        self._loop.dataloader_iterator, self._iterator = self._iterator, None
        set_place(self._loop, self._place.iteration, self._place.epoch)
        return None

    def _validate(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._passes_over_validation and self._progress.is_between_steps):
            return run(*args, **kwargs)
        self._passes_over_validation = False
        self._finish_stage(VALIDATION, metrics=self._metrics)
        return self._metrics

    def _finish_stage(self, stage: str, **arguments: Any) -> None:
        """Some hooks come after the one that saved, as EarlyStoppingHook does."""
        later = dropwhile(lambda hook: not isinstance(hook, CheckpointHook), self._runner.hooks)
        for hook in later if stage == self._place.reached else ():
            if type(hook).__name__ in self._later_hooks:
                getattr(hook, stage)(self._runner, **arguments)


class _OnePass:
    """Stands in for the loop's loader until the loop asks it for an iterator."""

    def __init__(self, loop: Any, batches: Iterator[Any]) -> None:
        self._loop, self._loader, self._batches = loop, loop.dataloader, batches

    def __iter__(self) -> Iterator[Any]:
        self._loop.dataloader = self._loader
        return self._batches

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


@contextmanager
def _weights_kept(runner: Runner) -> Iterator[None]:
    """A hook may reset a head or lower the rate as an epoch starts. The checkpoint has that."""
    modules = [runner.model, *averages_of(runner)]
    tensors = [one for module in modules for one in (*module.parameters(), *module.buffers())]
    copies = [one.detach().to('cpu', copy=True) for one in tensors]
    optimizers = [wrapper.optimizer for wrapper in wrappers_of(runner)]
    tables = [table for one in optimizers for table in (*one.param_groups, one.state)]
    settings = [dict(table) for table in tables]
    yield
    with torch.no_grad():
        for tensor, values in zip(tensors, copies):
            if tensor.shape == values.shape:
                tensor.copy_(values)
    for table, values in zip(tables, settings):
        table.update(values)
