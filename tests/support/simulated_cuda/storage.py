"""Tensors whose device is `cuda`, and whose bytes are in host memory."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor, UntypedStorage

from tests.support.simulated_cuda.state import DEVICE, memory
from tests.support.simulated_cuda.streams import Uses

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


class _Allocation:
    """Holds a block of the card for as long as its storage lives."""

    block = None

    def __init__(self, size: int) -> None:
        self.uses = Uses()
        self.block = memory.allocate(size, self.uses.home.cuda_stream) if size else None

    def __del__(self, release: Any = memory.release) -> None:  # bound early, for Python's exit
        if self.block is not None:
            release(self.block, self.uses.free())


def on_device(host: UntypedStorage) -> UntypedStorage:
    """A device storage over the same bytes. Raises OutOfMemoryError if the card has no room."""
    allocation = _Allocation(host.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host, storage.allocation = host, allocation  # torch keeps these with the storage
    return storage


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes."""
    alias = torch.empty(0, dtype=tensor.dtype, device='cpu')
    storage = _host_storage(tensor.untyped_storage())
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def uses_of(tensor: Tensor) -> Uses | None:
    allocation = getattr(tensor.untyped_storage(), 'allocation', None)
    return allocation and allocation.uses


def _host_storage(storage: UntypedStorage) -> UntypedStorage:
    if hasattr(storage, 'host'):
        return storage.host
    if not storage.nbytes():
        return UntypedStorage(device='cpu')
    # C++ code made it from a pointer, as pickling does.
    place = storage.data_ptr(), torch.device('cpu'), storage.nbytes()
    return torch._C._construct_storage_from_data_pointer(*place)


def point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    """Make `tensor` a view of `storage`, with the shape and strides of `like`."""
    layout = like.storage_offset(), like.shape, like.stride()
    _SET_STORAGE.redispatch(CPU_KEYS, tensor, storage, *layout)
    return tensor


def new_tensor(storage: UntypedStorage, like: Tensor) -> Tensor:
    return point(_shim().empty_tensor(like.dtype), storage, like)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def install() -> None:
    _shim()
    clone_on_host = UntypedStorage.clone

    def clone(storage: UntypedStorage) -> UntypedStorage:
        """For deepcopy, since no C++ allocator serves this device."""
        if storage.device.type != 'cuda':
            return clone_on_host(storage)
        return on_device(_host_storage(storage).clone())

    def load(host: UntypedStorage, location: str) -> UntypedStorage | None:
        return on_device(host) if location.startswith('cuda') else None

    UntypedStorage.clone = clone
    torch.serialization.register_package(1, lambda storage: None, load)


@functools.lru_cache(maxsize=None)
def _shim() -> ctypes.PyDLL:
    """shim.cpp, which is compiled once for each environment."""
    source, root = Path(__file__).with_name('shim.cpp'), Path(torch.__file__).parent
    digest = hashlib.sha1(source.read_bytes()).hexdigest()[:8]
    built = Path(sys.prefix) / f'simulated_cuda_{digest}.so'
    if not built.exists():
        partial = f'{built}.{os.getpid()}'  # several processes may start at once
        command = ['g++', '-std=c++20', '-shared', '-fPIC', source, '-o', partial]
        for prefix in (root, sys.base_prefix):  # where pip and conda put torch's files
            command += [f'-I{prefix}/include', f'-L{prefix}/lib']
        command += [f'-I{sysconfig.get_path("include")}', '-lc10', '-ltorch_cpu', '-ltorch_python']
        subprocess.run(command, check=True)
        os.replace(partial, built)
    library = ctypes.PyDLL(str(built))
    library.empty_tensor.restype = ctypes.py_object
    library.empty_tensor.argtypes = [ctypes.py_object]
    return library
