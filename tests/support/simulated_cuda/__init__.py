"""One CUDA device for a torch 2.13 that was built without CUDA. docs/gpu.md says what it shows.

Its tensors are plain torch.Tensors whose type is `cuda` and whose bytes are in host memory. Each
CPU kernel is registered again for the device. It uses private names of torch throughout.
"""

from __future__ import annotations

import sys

import torch

from tests.support.simulated_cuda import api, collectives, kernels, storage
from tests.support.simulated_cuda.state import memory, state
from tests.support.simulated_cuda.streams import timeline
from tests.support.simulated_cuda.transfers import slow_copies

__all__ = ['install', 'memory', 'slow_copies', 'state', 'timeline']


def install() -> None:
    """Call it once in a process, before any backward pass. It can't be undone."""
    if torch.backends.cuda.is_built() or not torch.__version__.startswith('2.13.'):
        raise RuntimeError(
            f'The simulated device needs torch 2.13 built without CUDA, not {torch.__version__}. '
            'The `simulated` stack has it.'
        )
    if 'mmengine' in sys.modules:
        raise RuntimeError('mmengine has already chosen the CPU. Install the device before it.')
    storage.install()
    api.install()
    kernels.install()
    collectives.install()
