"""float16 with a real GradScaler, on any device."""

import functools

import pytest
import torch

from tests.support import devices


def grad_scaler(**arguments):
    if devices.name() == 'cpu' and not hasattr(torch.amp, 'GradScaler'):
        pytest.skip('this torch has no GradScaler for the CPU')
    if hasattr(torch.amp, 'GradScaler'):
        return torch.amp.GradScaler(devices.device().type, **arguments)
    return torch.cuda.amp.GradScaler(**arguments)


def enable(monkeypatch):
    """mmengine's AmpOptimWrapper refuses the CPU."""
    if devices.name() != 'cpu':
        return
    grad_scaler()
    module = 'mmengine.optim.optimizer.amp_optimizer_wrapper'
    monkeypatch.setattr(f'{module}.is_cuda_available', lambda: True)
    monkeypatch.setattr(f'{module}.GradScaler', functools.partial(torch.amp.GradScaler, 'cpu'))
    # mmengine allows only bfloat16 on the CPU, and that doesn't overflow.
    monkeypatch.setattr(
        'mmengine.runner.amp.autocast',
        lambda dtype: torch.autocast('cpu', dtype=dtype or torch.float16),
    )
