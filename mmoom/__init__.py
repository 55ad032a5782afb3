"""MMEngine hooks that carry training through NaNs, spikes, out-of-memory errors and leaks."""

from mmoom.errors import TrainingStopped
from mmoom.hooks.auto_batch import AutoBatchHook
from mmoom.hooks.divergence import DivergenceHook
from mmoom.hooks.memory_leak import MemoryLeakHook
from mmoom.hooks.nan_skip import NaNSkipHook
from mmoom.integrations.pytorch.guard import Guard
from mmoom.integrations.pytorch.split_on_oom import split_on_oom
from mmoom.version import __version__

__all__ = [
    'AutoBatchHook',
    'DivergenceHook',
    'Guard',
    'MemoryLeakHook',
    'NaNSkipHook',
    'TrainingStopped',
    '__version__',
    'split_on_oom',
]
