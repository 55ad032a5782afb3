"""Where and how a model runs: its device, autocast, and the modules that can be watched."""

from __future__ import annotations

import torch
from torch import nn
from torch.jit import ScriptModule


def device_of(model: nn.Module) -> torch.device:
    """Where it computes. With FSDP's CPU offloading, that is not where its shards are."""
    if (parameter := next(model.parameters(), None)) is None:
        return torch.device('cpu')
    mesh = getattr(parameter, 'device_mesh', None)
    if mesh is None or mesh.device_type == parameter.device.type:
        return parameter.device
    return torch.device(mesh.device_type, getattr(torch, mesh.device_type).current_device())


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


def eager_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose calls can be watched and wrapped.

    TorchScript modules allow no hooks, and DataParallel replicas would call the original's wrapper.
    A second call of a DistributedDataParallel would ask for a second average of its gradients.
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
        if not isinstance(module, (ScriptModule, nn.parallel.DistributedDataParallel))
        and module not in replicated
    }
