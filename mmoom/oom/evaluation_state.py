"""What a model or a metric holds before a batch, so that a second try counts nothing twice."""

from __future__ import annotations

import sys
from typing import Any, ContextManager, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmoom.rollback.fingerprints import fingerprints
from mmoom.rollback.forward_state import Attributes
from mmoom.rollback.objects import can_change, is_a, reachable
from mmoom.rollback.snapshot import Snapshot
from mmoom.utils.tensors import is_small
from mmoom.utils.torch_private import module_tables, own_attributes
from mmoom.utils.trees import map_tensors, tensors_in

# Copying more for each batch would be slow.
_MOST_OBJECTS = 2**14
_MOST_ARRAY_BYTES = 2**25


class KeptState:
    """Copies all of `roots`, the attributes of `owners`, and the tops of `shallow` containers."""

    def __init__(
        self, roots: list[Any], owners: Sequence[Any] = (), shallow: Sequence[Any] = ()
    ) -> None:
        self._roots = roots
        self._tops = {id(one): one for one in (*map(vars, owners), *shallow)}
        kinds = {kind for owner in set(map(type, owners)) for kind in owner.__mro__}
        self._packages = frozenset(str(kind.__module__).partition('.')[0] for kind in kinds)
        objects = self._objects(_MOST_OBJECTS)
        self._count = len(objects)
        # A large tensor shows whether it was written to, and an array doesn't.
        arrays = [one for one in objects if is_a(one, np.ndarray) and can_change(one)]
        large = [one for one in arrays if not is_small(one)]
        self._has_all_arrays = sum(one.nbytes for one in large) <= _MOST_ARRAY_BYTES
        self._arrays = Snapshot(large if self._has_all_arrays else (), with_large=True)
        self._others = Snapshot([*self._tops.values(), *objects], with_large=False)

    def restore(self) -> bool:
        """Return whether all of it is known to be as it was."""
        if self._others.is_lost or not self._has_all_arrays:
            return False
        self._others.restore()
        self._arrays.restore()
        return len(self._objects(sys.maxsize)) == self._count

    def fingerprint(self) -> list[Any]:
        """Of the present state. Two are equal if nothing changed between them."""
        return fingerprints({0: [*self._tops.values(), *self._objects(_MOST_OBJECTS)]})[0]

    def _objects(self, most: int) -> list[Any]:
        return reachable(self._roots, self._packages, self._tops, most)


def model_state(model: nn.Module) -> KeptState:
    """As a tracker's, from frame to frame. torch's own layers keep none in evaluation."""
    modules = _with_state(model)
    return KeptState(_values_of(modules), modules, _tables_of(modules))


def metric_state(metric: Any) -> KeptState:
    """Its `results` are many, and only one at either end can be a running total."""
    results = getattr(metric, 'results', None)
    shallow, roots = (
        ([results], [*results[:1], *results[-1:]]) if type(results) is list else ([], [])
    )
    roots += vars(metric).values()
    held = [one for one in (metric, *vars(metric).values()) if is_a(one, nn.Module)]
    modules = [module for one in held for module in _with_state(one) if module is not metric]
    return KeptState(roots + _values_of(modules), [metric, *modules], shallow + _tables_of(modules))


def moved_to(model: nn.Module, device: torch.device) -> ContextManager[None]:
    """For a while, on copies. It also moves what `Module.to` misses, such as mmyolo's priors."""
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


def numbers_in(outputs: Any) -> np.ndarray:
    """A copy of the numbers in some predictions, as one row."""
    found: list[Any] = [np.zeros(0)]
    for item in reachable([[outputs]], most=sys.maxsize):
        if is_a(item, Tensor):
            found.append(item.detach().cpu().double().numpy())
        elif is_a(item, np.ndarray) and item.dtype.kind in 'biuf':
            found.append(item)
        elif is_a(item, (dict, list, tuple)):
            values = item.values() if is_a(item, dict) else item
            found.append([one for one in values if is_a(one, (int, float, np.number))])
    return np.concatenate([np.ravel(one) for one in found])


def are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, atol=1e-5, equal_nan=True)


def _with_state(model: nn.Module) -> list[nn.Module]:
    return [
        one
        for one in model.modules()
        if one is model or not type(one).__module__.startswith('torch.nn.')
    ]


def _values_of(modules: list[nn.Module]) -> list[Any]:
    values = (value for module in modules for value in own_attributes(module).values())
    return [value for value in values if not is_a(value, nn.Parameter)]


def _tables_of(modules: list[nn.Module]) -> list[Any]:
    return [table for module in modules for table in module_tables(module)]
