"""The faults, as hooks that mmoom knows nothing of."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

import tools.demokit.faults  # noqa: F401 (registers MemoryCapHook)


@HOOKS.register_module()
class PoisonHook(Hook):
    """Puts a NaN into one pixel of every 50th batch."""

    def before_train_iter(self, runner: Runner, data_batch: Any, **_: Any) -> None:
        if runner.iter % 50 == 24:
            data_batch['inputs'][0] = data_batch['inputs'][0].float()
            data_batch['inputs'][0][0, 0, 0] = float('nan')


@HOOKS.register_module()
class ForceSplitHook(Hook):
    """Runs out of memory when more than `samples` are trained on at once."""

    def __init__(self, samples: int) -> None:
        self.samples = samples

    def before_train(self, runner: Runner) -> None:
        runner.model.backbone.register_forward_pre_hook(self._refuse)

    def _refuse(self, _: Any, inputs: Any) -> None:
        if torch.is_grad_enabled() and len(inputs[0]) > self.samples:
            torch.empty(2**50, dtype=torch.uint8)
