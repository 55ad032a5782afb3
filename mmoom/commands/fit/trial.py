"""Run training steps at one batch size, under a limit, and leave the weights as they were."""

from __future__ import annotations

import copy
import gc
import time
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any, Callable, ContextManager, Iterable, Iterator

import torch
from mmengine.runner import Runner
from torch import Tensor

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.budget import Budget, budget_for
from mmoom.memory.cuda import release_cached_memory
from mmoom.oom.rescues.loss_weights import growth
from mmoom.step.lone_values import lone_values_allowed
from mmoom.utils.autograd import flush_failed_backward
from mmoom.utils.models import device_of
from mmoom.utils.patching import patched
from mmoom.utils.trees import tensors_in

Context = Callable[[], ContextManager[Any]]


class Trials:
    """`distributed` reserves the memory of DDP's buckets: one more copy of the gradients."""

    def __init__(self, runner: Runner, limit: int, distributed: bool) -> None:
        self.last_error = ''
        self.seconds: dict[int, float] = {}  # of the last step at each batch size
        self._model = runner.model.train()
        self._wrapper = runner.optim_wrapper
        self._optimizer = runner.optim_wrapper.optimizer
        self._collate: Callable[[Any], Any] = runner.train_dataloader.collate_fn
        self._device = device_of(self._model)
        self._initial_scaler = getattr(self._wrapper, 'loss_scaler', None)
        self._limit = limit
        self._distributed = distributed
        for group in self._optimizer.param_groups:
            group['lr'] = 0.0  # with no warm-up, the weights could diverge

    def peak(
        self, batches: Iterable[list[Any]], accumulates: bool, rescue: Context = nullcontext
    ) -> int | None:
        """The most bytes in use at once, or None if memory ran out. Steps run in `rescue`."""
        self._clear()
        budget = budget_for(self._device, self._limit, self._persistent_tensors)
        try:
            budget.begin_measuring()
            self._run(iter(batches), budget, accumulates, rescue)
            return budget.peak()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.last_error = str(error)
        return None

    def loss_is_summed(self, sample: Any) -> bool:
        """Does the loss grow with the batch, as YOLOv5's does?"""
        losses = [self.forward([sample] * times, torch.no_grad) for times in (1, 2)]
        return all(len(one) == 1 for one in losses) and bool(growth(*(one[0] for one in losses)))

    def forward(self, samples: list[Any], context: Context) -> list[float]:
        """Run the model's step up to its backward, and return the losses that it gave."""
        self._clear()
        losses: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(self._fresh_preprocessor())
            stack.enter_context(lone_values_allowed(self._model))
            stack.enter_context(patched(self._wrapper, 'backward', losses.append))
            stack.enter_context(patched(self._wrapper, 'step', lambda **_: None))
            stack.enter_context(context())
            self._step(self._collate(list(map(copy.deepcopy, samples))))
        return [float(loss.detach().sum()) for loss in losses]

    def _run(
        self, batches: Iterator[list[Any]], budget: Budget, accumulates: bool, rescue: Context
    ) -> None:
        with budget.enforced():
            buckets = self._dummy_gradients() if self._distributed else []
        first = next(batches)
        # Only the second step has the optimizer's state, and the size that a batch resize chose.
        with self._fresh_preprocessor():
            for batch in map(self._collate, chain([copy.deepcopy(first), first], batches)):
                with budget.enforced(), rescue():
                    start = self._clock()
                    (self._accumulating_step if accumulates else self._step)(batch)
                    self.seconds[len(first)] = self._clock() - start
                    if self._initial_scaler is not None:
                        self._force_update()
        del buckets

    def _clock(self) -> float:
        if self._device.type == 'cuda':
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _step(self, batch: Any) -> None:
        self._model.train_step(batch, optim_wrapper=self._wrapper)

    def _accumulating_step(self, batch: Any) -> None:
        """Simulate gradient accumulation: earlier gradients stay in memory until the update."""
        self._optimizer.zero_grad(set_to_none=True)
        earlier, step = self._dummy_gradients(), self._wrapper.step

        def update(**kwargs: Any) -> None:
            earlier.clear()
            step(**kwargs)

        with patched(self._wrapper, 'step', update):
            self._step(batch)

    def _force_update(self) -> None:
        """GradScaler skips a run's first updates, which would hide the optimizer's memory."""
        for parameter in self._trainable_parameters():
            parameter.grad = torch.zeros_like(parameter)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _fresh_preprocessor(self) -> ExitStack:
        """Use a copy, because a batch resize keeps its last size between steps."""
        stack = ExitStack()
        if (original := getattr(self._model, 'data_preprocessor', None)) is not None:
            self._model.data_preprocessor = copy.deepcopy(original)
            stack.callback(setattr, self._model, 'data_preprocessor', original)
        return stack

    def _clear(self) -> None:
        flush_failed_backward(self._device)
        self._optimizer.zero_grad(set_to_none=True)
        self._optimizer.state.clear()  # a failed update leaves it incomplete
        if self._initial_scaler is not None:  # after a failed update, it refuses to unscale again
            self._wrapper.loss_scaler = copy.deepcopy(self._initial_scaler)
        gc.collect()
        release_cached_memory()

    def _trainable_parameters(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group['params'] if p.requires_grad]

    def _dummy_gradients(self) -> list[Tensor]:
        return [torch.zeros_like(parameter) for parameter in self._trainable_parameters()]

    def _persistent_tensors(self) -> list[Tensor]:
        state = tensors_in(list(self._optimizer.state.values()))
        return [*self._model.parameters(), *self._model.buffers(), *state]
