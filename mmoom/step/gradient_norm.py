"""The size of an attempt's gradients. It reads them all, so the monitors share one reading."""

from __future__ import annotations

import torch
from torch import Tensor

from mmoom.rollback.optimizers import Updater
from mmoom.step.context import RunContext
from mmoom.step.monitor import Check
from mmoom.utils.tensors import gradients_of, group_by_kind, norms_of


class GradientNorm:
    """A check that comes after `check()` finds the `norm`, and the loss `scale` that is in it."""

    def __init__(self, context: RunContext, updater: Updater | None = None) -> None:
        """With an `updater`, it reads the gradients of that one alone."""
        self._device = context.device
        self.holders = context.gradient_holders if updater is None else updater.parameters
        scalers = context.scalers if updater is None else filter(None, [updater.scaler])
        self._scalers = [one for one in scalers if one.is_enabled()]
        self._pending: Check | None = None
        self.is_scaled = bool(self._scalers)
        self.norm, self.scale = 0.0, 1.0

    def check(self) -> Check:
        """Ask after backward, under `no_grad`."""
        self._pending = self._pending or Check(self._scalars(), self._note)
        return self._pending

    def _scalars(self) -> list[Tensor]:
        groups = group_by_kind(gradients_of(self.holders()))
        if not self.is_scaled:
            return norms_of(groups, self._device)
        unit = torch.ones((), device=self._device)
        scales = [one.scale(unit).reshape(()) for one in self._scalers]
        # In bfloat16 the loss scale grows until the squares of good gradients overflow.
        return [*norms_of(groups, self._device, order=1), *scales]

    def _note(self, values: list[float]) -> None:
        self._pending = None
        self.scale = max((values.pop() for _ in self._scalers), default=1.0)
        self.norm = sum(values)
