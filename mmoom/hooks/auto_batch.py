"""AutoBatchHook."""

from __future__ import annotations

from typing import Any, Callable

import torch
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmoom.hooks.base import GuardHook
from mmoom.integrations.mmengine.predict_step import PredictStep
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.oom.evaluation import Evaluator
from mmoom.oom.policy import OOMOptions
from mmoom.registry import register
from mmoom.utils.forward_state import device_of
from mmoom.utils.patching import Interception


@register
class AutoBatchHook(GuardHook):
    """Retry a batch that ran out of memory: first with blocks recomputed, then split.

    The batch size stays as configured. In validation and testing a batch is split, and a sample
    that doesn't fit alone runs on the CPU.

    Args:
        memory_limit: A cap on the steps' tensors, such as '6GiB', on a GPU or on the CPU.
        exact_only: Stop the run rather than go on after a rescue that isn't exact, such as a split.
    """

    def __init__(self, *, memory_limit: str | int | None = None, exact_only: bool = False) -> None:
        options = OOMOptions(memory_limit, exact_only)
        super().__init__(options)
        self._limit = options.limit
        self._evaluators: dict[str, Evaluator] = {}
        self._interception = Interception()

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._guard_prediction(runner, 'val', batch_idx)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._guard_prediction(runner, 'test', batch_idx)

    def after_val_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        self._interception.disarm()

    after_test_iter = after_val_iter

    def after_run(self, runner: Runner) -> None:
        self._evaluators.clear()

    def _guard_prediction(self, runner: Runner, phase: str, batch_idx: int) -> None:
        model, name = runner.model, f'{phase}_step'
        # Test-time augmentation calls the inner model once for each view of the batch.
        has_views = False
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            has_views |= isinstance(model, BaseTTAModel)
            model = model.module
        journal = journal_of(runner, phase, batch_idx)
        if phase not in self._evaluators:
            self._evaluators[phase] = Evaluator(model, journal, self._limit)

        def around(step: Callable[[Any], Any], data: Any) -> Any:
            outputs = self._evaluators[phase](PredictStep(model, name, step, data))
            self._interception.arm(model, name, around)
            if has_views:  # the views are merged next, and this one may have run on the CPU
                return [_to_device(device_of(model), prediction) for prediction in outputs]
            return outputs

        self._interception.arm(model, name, around)


def _to_device(device: torch.device, prediction: Any) -> Any:
    is_movable = isinstance(prediction, (BaseDataElement, torch.Tensor))
    return prediction.to(device) if is_movable else prediction
