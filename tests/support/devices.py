"""The device that the tests run on: the CPU, the simulated CUDA device or a real GPU.

An environment variable holds the choice, so that child processes follow it.
"""

from __future__ import annotations

import collections
import collections.abc
import functools
import os
from contextlib import nullcontext
from typing import Any, ContextManager

import torch

from tests.support import mmcv_ops
from tools.stacks import DEVICE_VARIABLE


def name() -> str:
    return os.environ.get(DEVICE_VARIABLE, 'cpu')


def device() -> torch.device:
    return torch.device('cpu' if name() == 'cpu' else 'cuda')


def as_default() -> ContextManager[Any]:
    return nullcontext() if name() == 'cpu' else device()


def description() -> str:
    return 'the CPU' if name() == 'cpu' else torch.cuda.get_device_name(0)


@functools.lru_cache(maxsize=None)
def set_up() -> None:
    """Call it before mmengine is imported, which chooses its device once."""
    # mmrotate 1.0.0rc1 imports this name, which Python 3.10 removed.
    collections.Sequence = collections.abc.Sequence
    os.environ.pop('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', None)  # users haven't set it
    torch.set_num_threads(1)
    mmcv_ops.install_if_missing()
    if name() == 'cuda':
        os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':16:8'  # the smaller of the repeatable sizes
        use_repeatable_kernels(True)
    elif name() == 'simulated':
        from tests.support import simulated_cuda

        simulated_cuda.install()
    else:
        os.environ['CUDA_VISIBLE_DEVICES'] = ''


def use_repeatable_kernels(wanted: bool) -> None:
    """With them, two runs on a GPU can be compared bit for bit. Users train without them."""
    if name() == 'cuda':
        torch.use_deterministic_algorithms(wanted, warn_only=True)
        torch.backends.cudnn.deterministic = wanted
        torch.backends.cudnn.allow_tf32 = not wanted
