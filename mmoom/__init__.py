"""MMEngine hooks that carry training through NaNs, spikes, a lack of memory, leaks and kills."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from mmoom.hooks.auto_batch import AutoBatchHook
    from mmoom.hooks.divergence import DivergenceHook
    from mmoom.hooks.guard import GuardHook
    from mmoom.hooks.memory_leak import MemoryLeakHook
    from mmoom.hooks.nan_skip import NaNSkipHook
    from mmoom.hooks.resume import ResumeHook

_HOOKS = dict(
    AutoBatchHook='auto_batch',
    DivergenceHook='divergence',
    GuardHook='guard',
    MemoryLeakHook='memory_leak',
    NaNSkipHook='nan_skip',
    ResumeHook='resume',
)
_lack = _lack_of_mmengine()  # all but the hooks work without it


def __getattr__(name: str) -> Any:
    if name not in _HOOKS:
        raise AttributeError(f"module 'mmoom' has no attribute {name!r}")
    if _lack is not None:
        raise ImportError(f'mmoom.{name} {_lack}')
    return getattr(importlib.import_module(f'mmoom.hooks.{_HOOKS[name]}'), name)


def _register_hooks() -> None:
    from mmoom.registry import register_builder

    # The hooks need mmengine.optim, which imports Transformers if that is installed.
    must_wait = 'mmengine.optim' not in sys.modules and (
        'transformers' in sys.modules or importlib.util.find_spec('transformers')
    )
    for name in _HOOKS:
        if must_wait:
            register_builder(name, __getattr__)
        else:
            __getattr__(name)


if _lack is None:
    _register_hooks()
