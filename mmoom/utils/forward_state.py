"""State that a forward pass reads and changes, captured so that the pass can be run again."""

from __future__ import annotations

import random
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import torch
from torch import nn
from torch.jit import ScriptModule


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device('cpu'))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """This thread's autocast dtype for the device, or None if autocast is off."""
    if hasattr(torch, 'get_autocast_dtype'):
        is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
            device.type
        )
        return torch.get_autocast_dtype(device.type) if is_on else None
    if device.type == 'cpu':
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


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


class Attributes:
    """A shallow copy of some objects' attributes. `edit(owner, attributes)` may change each."""

    def __init__(
        self, owners: Iterable[Any], edit: Callable[[Any, dict[str, Any]], None] | None = None
    ) -> None:
        self._copies = [(owner, vars(owner).copy()) for owner in owners]
        if edit is not None:
            for owner, attributes in self._copies:
                edit(owner, attributes)

    def restore(self) -> None:
        for owner, attributes in self._copies:
            object.__setattr__(owner, '__dict__', attributes.copy())

    @contextmanager
    def revisited(self) -> Iterator[None]:
        present = [(owner, vars(owner)) for owner, _ in self._copies]
        self.restore()
        try:
            yield
        finally:
            for owner, attributes in present:
                object.__setattr__(owner, '__dict__', attributes)


class AttributesAndLists(Attributes):
    """Also restores the items of attributes that are lists."""

    def __init__(self, owners: Iterable[Any]) -> None:
        super().__init__(owners)
        values = (value for _, attributes in self._copies for value in attributes.values())
        self._lists = [(value, value.copy()) for value in values if type(value) is list]

    def restore(self) -> None:
        super().restore()
        for items, before in self._lists:
            items[:] = before


def eager_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose calls can be watched and wrapped.

    TorchScript modules allow no hooks, and DataParallel replicas would call the original's wrapper.
    """
    replicated = {
        inner
        for module in model.modules()
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        for inner in module.modules()
    }
    return {
        name: module
        for name, module in model.named_modules()
        if not isinstance(module, ScriptModule) and module not in replicated
    }
