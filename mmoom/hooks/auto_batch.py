"""AutoBatchHook."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmoom.hooks.base import BaseHook, options_of
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.predict_step import PredictStep
from mmoom.integrations.mmengine.runner import journal_of, loop_of
from mmoom.memory.budget import Budget
from mmoom.oom.evaluation import Evaluator
from mmoom.oom.metrics import MetricGuard
from mmoom.oom.policy import OOMOptions
from mmoom.registry import register
from mmoom.utils.models import device_of
from mmoom.utils.patching import Interception


@register
class AutoBatchHook(BaseHook):
    """Retry a batch that ran out of memory: with blocks recomputed, then offloaded, then split.

    The batch size stays as configured. In validation and testing a batch is split, and a sample
    that doesn't fit alone runs on the CPU, as does a metric that runs out of memory.

    Args:
        memory_limit: A cap on the steps' tensors, such as '6GiB', on a GPU or on the CPU.
        exact_only: Stop the run rather than go on after a rescue that isn't exact, such as a split.
    """

    def __init__(self, *, memory_limit: str | int | None = None, exact_only: bool = False) -> None:
        super().__init__(OOMOptions(memory_limit, exact_only))
        self._evaluators: dict[str, Evaluator] = {}
        self._interception = Interception()
        self._metrics: list[Interception] = []

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._guard_prediction(runner, 'val', batch_idx, data_batch)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._guard_prediction(runner, 'test', batch_idx, data_batch)

    def after_val_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        for interception in (self._interception, *self._metrics):
            interception.disarm()

    after_test_iter = after_val_iter

    def after_run(self, runner: Runner) -> None:
        super().after_run(runner)
        self._evaluators.clear()

    def _guard_prediction(self, runner: Runner, phase: str, batch_idx: int, batch: Any) -> None:
        if not self._is_first(runner, AutoBatchHook):
            return
        model, name = runner.model, f'{phase}_step'
        # Test-time augmentation calls the inner model once for each view of the batch.
        has_views = False
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            has_views |= isinstance(model, BaseTTAModel)
            model = model.module
        journal = journal_of(runner, phase, batch_idx)
        if phase not in self._evaluators:
            self._evaluators[phase] = Evaluator(
                model, journal, options_of(runner)[OOMOptions].limit
            )

        def around(step: Callable[[Any], Any], data: Any) -> Any:
            outputs = self._evaluators[phase](PredictStep(model, name, step, data))
            self._interception.arm(model, name, around)
            if has_views:  # the views are merged next, and this one may have run on the CPU
                return [_to_device(device_of(model), prediction) for prediction in outputs]
            return outputs

        self.after_val_iter(runner)
        self._interception.arm(model, name, around)
        if batch_idx == 0:
            self._evaluators[phase].begin()
        metrics = getattr(getattr(loop_of(runner, phase), 'evaluator', None), 'metrics', ())
        guard = MetricGuard(self._evaluators[phase], journal, MMBatch(batch).samples)
        self._metrics = [Interception() for _ in metrics]
        for interception, metric in zip(self._metrics, metrics):
            interception.arm(metric, 'process', functools.partial(guard.process, metric))


def budget_of(runner: Runner, phase: str) -> Budget | None:
    """That of the evaluation that is running, if an AutoBatchHook guards it."""
    evaluators = (hook._evaluators for hook in runner.hooks if isinstance(hook, AutoBatchHook))
    evaluator = next(evaluators, {}).get(phase)
    return evaluator.budget if evaluator else None


def _to_device(device: torch.device, prediction: Any) -> Any:
    is_movable = isinstance(prediction, (BaseDataElement, torch.Tensor))
    return prediction.to(device) if is_movable else prediction
