"""Find the parts of an OpenMMLab model."""

from __future__ import annotations

from typing import Any

from mmengine.model import is_model_wrapper
from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    return model.get_submodule('module') if is_model_wrapper(model) else model


def helpers_of(model: nn.Module) -> list[Any]:
    """The model's objects that change their own attributes, but only in some iterations."""
    found = _task_modules(model)
    for module in model.modules():
        kinds = {cls.__name__ for cls in type(module).__mro__ if 'mmdet.' in str(cls.__module__)}
        if 'DropBlock' in kinds:  # it counts its calls
            found.append(module)
        elif 'DynamicRoIHead' in kinds:  # it collects IoUs, and adjusts its loss
            found += module.modules()
    return found


def _task_modules(model: nn.Module) -> list[Any]:
    """Assigners, samplers and coders, which are plain objects."""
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
    in_package = any('.task_modules.' in str(kind.__module__) for kind in type(item).__mro__)
    return in_package and hasattr(item, '__dict__') and not isinstance(item, nn.Module)
