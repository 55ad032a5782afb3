"""Find the parts of an OpenMMLab model."""

from __future__ import annotations

from typing import Any

from mmengine.model import is_model_wrapper
from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    return model.get_submodule('module') if is_model_wrapper(model) else model


def task_modules(model: nn.Module) -> list[Any]:
    """Its assigners, samplers and coders, which are plain objects. Some change as they run."""
    found: dict[int, Any] = {}
    owners: list[Any] = list(model.modules())
    for owner in owners:
        for value in vars(owner).values():
            for item in value if type(value) in (list, tuple) else (value,):
                if _is_task_module(item) and id(item) not in found:
                    found[id(item)] = item
                    owners.append(item)
    return list(found.values())


def _is_task_module(item: Any) -> bool:
    is_from_there = any('.task_modules.' in str(kind.__module__) for kind in type(item).__mro__)
    return is_from_there and hasattr(item, '__dict__') and not isinstance(item, nn.Module)
