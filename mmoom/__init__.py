"""MMEngine hooks that carry training through NaNs, spikes, a lack of memory, leaks and kills."""

from mmoom.errors import TrainingStopped
from mmoom.integrations.pytorch.guard import Guard
from mmoom.integrations.pytorch.split_on_oom import split_on_oom
from mmoom.utils.mmengine_version import lack_of_mmengine as _lack_of_mmengine
from mmoom.version import __version__

__all__ = [
    'AutoBatchHook',
    'DivergenceHook',
    'Guard',
    'GuardHook',
    'MemoryLeakHook',
    'NaNSkipHook',
    'ResumeHook',
    'TrainingStopped',
    '__version__',
    'split_on_oom',
]

if (_lack := _lack_of_mmengine()) is None:
    from mmoom.hooks.auto_batch import AutoBatchHook
    from mmoom.hooks.divergence import DivergenceHook
    from mmoom.hooks.guard import GuardHook
    from mmoom.hooks.memory_leak import MemoryLeakHook
    from mmoom.hooks.nan_skip import NaNSkipHook
    from mmoom.hooks.resume import ResumeHook
else:
    # All but the hooks work in plain PyTorch.
    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f'mmoom.{name} {_lack}')
        raise AttributeError(f"module 'mmoom' has no attribute {name!r}")
