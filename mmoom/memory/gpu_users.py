"""Who holds memory now: the model, its optimizer, and other processes on the same GPUs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_LAZY = (nn.parameter.UninitializedParameter, nn.parameter.UninitializedBuffer)


@dataclass(frozen=True)
class Holdings:
    """Bytes that don't depend on the batch."""

    weights: int
    gradients: int
    optimizer_state: int


@dataclass(frozen=True)
class Gpu:
    """Bytes on one device. `total` and `free` are None if it is too full to be asked."""

    index: int
    allocated: int
    reserved: int
    total: int | None
    free: int | None
    processes: dict[int, int]  # pid to bytes; empty without nvidia-ml-py


def count_holdings(model: nn.Module, optimizer: Optimizer | None) -> Holdings:
    parameters = list(model.parameters())
    return Holdings(
        weights=bytes_of([*parameters, *model.buffers()]),
        gradients=bytes_of(parameter.grad for parameter in parameters),
        optimizer_state=0 if optimizer is None else bytes_of(optimizer.state.values()),
    )


def read_gpus(model: nn.Module, every_visible: bool = False) -> list[Gpu]:
    """Read the GPUs in use. Asking another would start a CUDA context there, and take memory."""
    if not torch.cuda.is_initialized():
        return []
    wanted = {
        index
        for module in model.modules()
        if isinstance(module, nn.DataParallel)
        for index in module.device_ids
    }
    return [
        _read_gpu(index)
        for index in range(torch.cuda.device_count())
        if every_visible or index in wanted or torch.cuda.memory_reserved(index)
    ]


def _read_gpu(index: int) -> Gpu:
    free = total = None
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        if 'out of memory' not in str(error):
            raise
    allocated, reserved = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
    return Gpu(index, allocated, reserved, total, free, _processes(index))


def _processes(index: int) -> dict[int, int]:
    try:
        import pynvml
    except ImportError:
        return {}
    name = _nvml_name(index)
    try:
        pynvml.nvmlInit()
        try:
            if name.isdigit():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(name.encode())
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return {}
    # Windows gives None for each process's memory.
    return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory}


def _nvml_name(index: int) -> str:
    """A UUID if torch knows it. NVML numbers all the machine's GPUs, and not in CUDA's order."""
    visible = os.environ.get('CUDA_VISIBLE_DEVICES')
    name = visible.split(',')[index].strip() if visible else str(index)
    uuid = getattr(torch.cuda.get_device_properties(index), 'uuid', None)
    return name if uuid is None or name.startswith('MIG-') else f'GPU-{uuid}'


def bytes_of(values: Iterable[Any]) -> int:
    distinct = {id(tensor): tensor for tensor in _tensors(values)}
    return sum(_tensor_bytes(tensor) for tensor in distinct.values())


def _tensor_bytes(tensor: Tensor) -> int:
    # A sparse gradient's size can't be read without coalescing it, which allocates.
    if tensor.is_sparse or isinstance(tensor, _LAZY):
        return 0
    return tensor.numel() * tensor.element_size()


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict):
            yield from _tensors(value.values())
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)
