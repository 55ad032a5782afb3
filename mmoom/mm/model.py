"""Find the parts of an OpenMMLab model."""

from __future__ import annotations

from typing import Any

from mmengine.model import is_model_wrapper
from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    return model.get_submodule('module') if is_model_wrapper(model) else model


def helpers_of(model: nn.Module) -> list[Any]:
    """Its losses, and its assigners, samplers and coders. Some are changed as they run."""
    owners: list[Any] = list(model.modules())
    found = {id(module): module for module in owners if _is_from('.losses.', module)}
    for owner in owners:
        for value in vars(owner).values():
            for item in value if type(value) in (list, tuple) else (value,):
                if _is_task_module(item) and id(item) not in found:
                    found[id(item)] = item
                    owners.append(item)
    return list(found.values())


def _is_task_module(item: Any) -> bool:
    is_plain = hasattr(item, '__dict__') and not isinstance(item, nn.Module)
    return is_plain and _is_from('.task_modules.', item)


def _is_from(package: str, item: Any) -> bool:
    return any(package in str(kind.__module__) for kind in type(item).__mro__)
