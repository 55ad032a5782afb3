"""Registers hooks under both `Name` and `mmoom.Name`.

mmengine imports this module by name when a config has the prefix `mmoom.`.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from mmengine.registry import HOOKS as ROOT_HOOKS
from mmengine.registry import Registry

HookType = TypeVar('HookType', bound=type)

HOOKS = Registry('hook', parent=ROOT_HOOKS, scope='mmoom')
_builders: set[str] = set()


def register(hook: HookType) -> HookType:
    for registry in (HOOKS, ROOT_HOOKS):
        registry.register_module(module=hook, force=hook.__name__ in _builders)
    return hook


def register_builder(name: str, load: Callable[[str], Any]) -> None:
    """It stands in for a hook's class, until `load` has imported that."""

    def build(**arguments: Any) -> Any:
        return load(name)(**arguments)

    for registry in (HOOKS, ROOT_HOOKS):
        registry.register_module(name, module=build)
    _builders.add(name)
