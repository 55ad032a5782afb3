"""Find the parts of an OpenMMLab model."""

from __future__ import annotations

from typing import Any

from mmengine.model import is_model_wrapper
from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    return model.get_submodule('module') if is_model_wrapper(model) else model


def helpers_of(model: nn.Module) -> list[Any]:
    """The objects in it that are known to change their own attributes as they run.

    Guessing at others would put back half of a module's state, which is worse than none.
    """
    found = _task_modules(model)
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__ if _is_from('mmdet.', kind)}
        if 'DropBlock' in kinds:  # it counts its calls
            found.append(module)
        elif 'DynamicRoIHead' in kinds:  # it lists IoUs, and tunes its loss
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
    is_from_there = any(_is_from('.task_modules.', kind) for kind in type(item).__mro__)
    return is_from_there and hasattr(item, '__dict__') and not isinstance(item, nn.Module)


def _is_from(package: str, kind: type) -> bool:
    return package in str(kind.__module__)
