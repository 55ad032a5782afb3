"""State that a forward pass reads and changes, captured so that the pass can be run again."""

from __future__ import annotations

import random
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import torch
from torch import nn
from torch.jit import ScriptModule

from mmoom.utils.torch_private import own_attributes


class RandomState:
    """The RNG state of Python, NumPy, torch and one accelerator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = torch.get_rng_state()
        backend = None if device.type == 'cpu' else getattr(torch, device.type, None)
        self._backend: Any = backend if hasattr(backend, 'get_rng_state') else None
        self._which = () if device.type == 'mps' else (device,)  # MPS takes no device argument
        self._accelerator = self._backend.get_rng_state(*self._which) if self._backend else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._backend:
            self._backend.set_rng_state(self._accelerator, *self._which)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        present = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two states if no random number was generated between them."""
        generators = [state for state in (self._torch, self._accelerator) if state is not None]
        arrays = [self._numpy[1], *(state.numpy() for state in generators)]
        return (self._python, self._numpy[2:], *(array.tobytes() for array in arrays))


def attributes_of(owner: Any) -> dict[str, Any]:
    return own_attributes(owner) if isinstance(owner, nn.Module) else dict(vars(owner))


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

    @contextmanager
    def revisited(self) -> Iterator[None]:
        present = Attributes(self._owners)
        self.restore()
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
