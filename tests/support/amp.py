"""AmpOptimWrapper on the CPU, in float16 with a real GradScaler."""

import functools

import pytest
import torch


def enable_on_cpu(monkeypatch):
    if not hasattr(torch.amp, 'GradScaler'):
        pytest.skip('this torch has no GradScaler for the CPU')
    module = 'mmengine.optim.optimizer.amp_optimizer_wrapper'
    monkeypatch.setattr(f'{module}.is_cuda_available', lambda: True)
    monkeypatch.setattr(f'{module}.GradScaler', functools.partial(torch.amp.GradScaler, 'cpu'))
    # mmengine allows only bfloat16 on the CPU, and that doesn't overflow.
    monkeypatch.setattr(
        'mmengine.runner.amp.autocast',
        lambda dtype: torch.autocast('cpu', dtype=dtype or torch.float16),
    )
