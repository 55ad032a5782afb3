"""The demo's faults. They are ordinary transforms and hooks, which mmoom knows nothing of."""

from __future__ import annotations

import signal
from typing import Any, ClassVar

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS
from mmengine.runner import Runner

from mmoom.memory.budget import budget_for
from mmoom.utils.models import device_of
from mmoom.utils.trees import tensors_in
from mmoom.utils.units import parse_bytes


@TRANSFORMS.register_module()
class SpoilImage(BaseTransform):
    """Puts a NaN into one pixel of one sample, as a faulty augmentation would."""

    def __init__(self, index: int) -> None:
        self.index = index

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if results['sample_idx'] == self.index:
            results['img'] = results['img'].astype(np.float32)
            results['img'][0, 0] = np.nan
        return results


@HOOKS.register_module()
class BrightImageHook(Hook):
    """Gives one image of one batch the values of a 16-bit file."""

    def __init__(self, iteration: int) -> None:
        self._iteration = iteration

    def before_train_iter(self, runner: Runner, data_batch: Any, **_: Any) -> None:
        if runner.iter + 1 == self._iteration:
            data_batch['inputs'] = [image.float() for image in data_batch['inputs']]
            data_batch['inputs'][0] *= 256


@HOOKS.register_module()
class KeepBatchesHook(Hook):
    """Keeps every batch's images, as a forgotten debugging hook would."""

    images: ClassVar[list[Any]] = []

    def after_train_iter(self, runner: Runner, data_batch: Any, **_: Any) -> None:
        self.images.append(data_batch['inputs'])


@HOOKS.register_module()
class TimeLimitHook(Hook):
    """Sends SIGTERM in one iteration, as a scheduler does at a job's time limit."""

    def __init__(self, iteration: int) -> None:
        self._iteration = iteration

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        if runner.iter + 1 == self._iteration:
            signal.raise_signal(signal.SIGTERM)


@HOOKS.register_module()
class MemoryCapHook(Hook):
    """AutoBatchHook's `memory_limit` without the hook: a step that needs more fails."""

    def __init__(self, limit: str) -> None:
        self._limit = parse_bytes(limit)

    def before_train(self, runner: Runner) -> None:
        model, step = runner.model, runner.model.train_step

        def resident() -> list[Any]:
            optimizer_state = tensors_in(list(runner.optim_wrapper.optimizer.state.values()))
            return [*model.parameters(), *model.buffers(), *optimizer_state]

        def capped_step(data: Any, optim_wrapper: Any) -> Any:
            with budget.enforced():
                return step(data, optim_wrapper)

        budget = budget_for(device_of(model), self._limit, resident)
        model.train_step = capped_step


@HOOKS.register_module()
class OmitSpoiledBatchesHook(Hook):
    """For the reference run: a batch with a NaN or too bright a pixel never reaches the model."""

    def before_train(self, runner: Runner) -> None:
        step = runner.model.train_step

        def step_or_omit(data: Any, optim_wrapper: Any) -> Any:
            is_spoiled = not all(image.max() <= 255 for image in data['inputs'])
            return {} if is_spoiled else step(data, optim_wrapper)

        runner.model.train_step = step_or_omit
