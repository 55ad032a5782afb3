"""The size of an attempt's gradients. It reads them all, so the monitors share one reading."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mmoom.step.context import RunContext
from mmoom.utils.tensors import gradients_of, group_by_kind, total_norm


class GradientNorm:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.is_scaled = context.scaler is not None and context.scaler.is_enabled()

    @functools.cached_property
    def scalars(self) -> tuple[Tensor, Tensor]:
        """The norm, and the loss scale that is in it. Ask after backward, under `no_grad`."""
        context = self._context
        groups = group_by_kind(gradients_of(context.parameters()))
        one = torch.ones((), device=context.device)
        if not self.is_scaled:
            return total_norm(groups, context.device), one
        # In bfloat16 the loss scale grows until the squares of good gradients overflow.
        return total_norm(groups, context.device, order=1), context.scaler.scale(one).reshape(())
