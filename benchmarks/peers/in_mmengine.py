"""The methods that run in mmengine's Runner. Each returns the trained model, and what it did."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any, ContextManager
from unittest import mock

from mmdet.utils import AvoidCUDAOOM
from mmengine.runner import Runner, turn_on_activation_checkpointing
from torch import nn

from benchmarks.peers.task import BATCH, POISONED_BATCH, Task
from mmoom.events.file import read_events
from mmoom.memory.allocation_errors import is_out_of_memory
from tests.support import faults, runs

Trained = tuple[nn.Module, str]


def stock(task: Task) -> Trained:
    return _train(task, task.runner()), ''


def without_the_poisoned_batch(task: Task) -> Trained:
    return _train(task, task.runner([faults.Omit({POISONED_BATCH})])), ''


def with_mmoom(task: Task) -> Trained:
    runner = task.runner(runs.ALL_HOOKS)
    with host_apart():
        return _train(task, runner), rescue_of(runner)


def host_apart() -> ContextManager[Any]:
    """The cap stands for a GPU's size, so copies on the host don't count."""
    return mock.patch('mmoom.oom.exact_plans.is_apart_from_host', return_value=True)


def rescue_of(runner: Runner) -> str:
    events = read_events(Path(runner.log_dir) / 'mmoom' / 'events_rank0.jsonl')
    plans = [event['plan'] for event in events if 'plan' in event]
    parts = max((plan['parts'] for plan in plans), default=0)
    how = 'offloaded' if any('on_device' in plan for plan in plans) else 'recomputed'
    return f'{parts} parts' if parts > 1 else how * parts


def check_invalid_loss(task: Task) -> Trained:
    return _train(task, task.runner([dict(type='CheckInvalidLossHook', interval=1)])), ''


def avoid_cuda_oom(task: Task) -> Trained:
    runner = task.runner()
    runner.model.loss = AvoidCUDAOOM.retry_if_cuda_oom(runner.model.loss)
    return _train(task, runner), ''


def with_cp(task: Task) -> Trained:
    return _train(task, task.runner(changes={'backbone.with_cp': True})), ''


def activation_checkpointing(task: Task) -> Trained:
    return _train(task, checkpointing_runner(task)), ''


def checkpointing_runner(task: Task) -> Runner:
    """As the config key `activation_checkpointing` does, for the backbone's stages."""
    runner = task.runner()
    stages = [
        f'backbone.{name}'
        for name, _ in runner.model.backbone.named_children()
        # Its checkpoints drop the gradients of a stage whose input needs none.
        if name.startswith('stage') or name in ('layer3', 'layer4')
    ]
    turn_on_activation_checkpointing(runner.model, stages)
    return runner


def skip_by_hand(task: Task) -> Trained:
    return _train(task, skipping_runner(task)), ''


def skipping_runner(task: Task) -> Runner:
    runner = task.runner()
    update = runner.optim_wrapper.update_params
    runner.optim_wrapper.update_params = lambda loss: loss.isfinite() and update(loss)
    return runner


def accumulation(task: Task) -> Trained:
    """The fewest parts that fit. The failed runs that found them are not timed."""
    parts = 1
    while True:
        try:
            return _train(task, task.runner(parts=parts)), f'{parts} parts' * (parts > 1)
        except RuntimeError as error:
            if parts == BATCH or not is_out_of_memory(error):
                raise
        parts *= 2
        gc.collect()


def _train(task: Task, runner: Runner) -> Any:
    with task.measured():
        for index, batch in enumerate(runner.train_dataloader):
            runner.train_loop.run_iter(index, batch)
    return runner.model
