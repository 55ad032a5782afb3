"""State that a forward pass reads and changes, captured so that the pass can be run again."""

from __future__ import annotations

import random
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch.jit import ScriptModule

from mmoom.utils.torch_private import own_attributes


class RandomState:
    """The RNG state of Python, NumPy, torch and one accelerator. `values` has each by its name."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.values: dict[str, Any] = dict(
            python=random.getstate(), numpy=np.random.get_state(), torch=torch.get_rng_state()
        )
        self._which = () if device.type == 'mps' else (device,)  # MPS takes no device argument
        if device.type != 'cpu' and hasattr(getattr(torch, device.type, None), 'get_rng_state'):
            self.values[device.type] = getattr(torch, device.type).get_rng_state(*self._which)

    def restore(self) -> None:
        random.setstate(self.values['python'])
        np.random.set_state(self.values['numpy'])
        torch.set_rng_state(self.values['torch'])
        if (accelerator := self.values.get(self._device.type)) is not None:
            getattr(torch, self._device.type).set_rng_state(accelerator, *self._which)

    def revisited(self) -> ContextManager[None]:
        return _revisited(self, lambda: RandomState(self._device))

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two states if no random number was generated between them."""
        python, numpy, *generators = self.values.values()
        arrays = [numpy[1], *(state.numpy() for state in generators)]
        return (python, numpy[2:], *(array.tobytes() for array in arrays))


class Attributes:
    """A shallow copy of some objects' attributes. `edit(owner, attributes)` may change each."""

    def __init__(
        self, owners: Iterable[Any], edit: Callable[[Any, dict[str, Any]], None] | None = None
    ) -> None:
        self._owners = list(owners)
        self._tables = list(map(_table_of, self._owners))
        if edit is not None:
            for owner, attributes in zip(self._owners, self._tables):
                edit(owner, attributes)

    def restore(self) -> None:
        for owner, attributes in zip(self._owners, self._tables):
            _set_table(owner, attributes)

    def revisited(self) -> ContextManager[None]:
        return _revisited(self, lambda: Attributes(self._owners))


class Modes:
    """Which modules are in training mode. A step may fail between its `eval()` and `train()`."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self._before = [
            getattr(one, 'training', None) for one in modules
        ]  # frozen scripts have none

    def restore(self) -> None:
        for module, was_training in zip(self._modules, self._before):
            if getattr(module, 'training', None) != was_training:
                module.training = was_training


@contextmanager
def _revisited(earlier: Any, take_copy: Callable[[], Any]) -> Iterator[None]:
    """The present is copied on entering, which may be long after this call."""
    present = take_copy()
    earlier.restore()
    try:
        yield
    finally:
        present.restore()


def _table_of(owner: Any) -> dict[str, Any]:
    """TorchScript keeps all attributes in C++, buffers and parameters among them."""
    return own_attributes(owner) if isinstance(owner, ScriptModule) else vars(owner).copy()


def _set_table(owner: Any, attributes: dict[str, Any]) -> None:
    if not isinstance(owner, ScriptModule):
        vars(owner).clear()
        vars(owner).update(attributes)
        return
    for name, value in attributes.items():
        if getattr(owner, name) is not value:
            setattr(owner, name, value)
