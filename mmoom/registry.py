"""Registers hooks under both `Name` and `mmoom.Name`.

mmengine imports this module by name when a config has the prefix `mmoom.`.
"""

from __future__ import annotations

from typing import TypeVar

from mmengine.registry import HOOKS as ROOT_HOOKS
from mmengine.registry import Registry

HookType = TypeVar('HookType', bound=type)

HOOKS = Registry('hook', parent=ROOT_HOOKS, scope='mmoom')


def register(hook: HookType) -> HookType:
    HOOKS.register_module(module=hook)
    ROOT_HOOKS.register_module(module=hook)
    return hook
