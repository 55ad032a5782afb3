"""Run a model on another device for a while, without moving its own tensors."""

from __future__ import annotations

from typing import Any, ContextManager

import torch
from torch import Tensor, nn

from mmoom.rollback.forward_state import Attributes
from mmoom.utils.trees import map_tensors, tensors_in


def moved_to(model: nn.Module, device: torch.device) -> ContextManager[None]:
    """Also moves what `Module.to` misses, such as the priors that mmyolo's heads cache."""
    moved: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in moved:  # tied weights are copied once
            copy = tensor.detach().to(device)
            moved[id(tensor)] = (
                nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
            )
        return moved[id(tensor)]

    def edit(_: nn.Module, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            if isinstance(value, torch.device):
                attributes[name] = device
            elif tensors_in(value):
                attributes[name] = map_tensors(move, value)

    return Attributes(model.modules(), edit).revisited()
