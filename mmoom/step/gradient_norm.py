"""The size of an attempt's gradients. It reads them all, so the monitors share one reading."""

from __future__ import annotations

import torch
from torch import Tensor

from mmoom.step.context import RunContext
from mmoom.step.monitor import Check
from mmoom.utils.tensors import gradients_of, group_by_kind, norms_of


class GradientNorm:
    """A check that comes after `check()` finds the `norm`, and the loss `scale` that is in it."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._pending: Check | None = None
        self.is_scaled = context.scaler is not None and context.scaler.is_enabled()
        self.norm, self.scale = 0.0, 1.0

    def check(self) -> Check:
        """Ask after backward, under `no_grad`."""
        self._pending = self._pending or Check(self._scalars(), self._note)
        return self._pending

    def _scalars(self) -> list[Tensor]:
        context = self._context
        groups = group_by_kind(gradients_of(context.gradient_holders()))
        if not self.is_scaled:
            return norms_of(groups, context.device)
        scale = context.scaler.scale(torch.ones((), device=context.device)).reshape(())
        # In bfloat16 the loss scale grows until the squares of good gradients overflow.
        return [*norms_of(groups, context.device, order=1), scale]

    def _note(self, values: list[float]) -> None:
        self._pending = None
        self.scale = values.pop() if self.is_scaled else 1.0
        self.norm = sum(values)
