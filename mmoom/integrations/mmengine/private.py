"""Every private mmengine name that the hooks use. A test fails if one changes."""

from __future__ import annotations

from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.optim import OptimWrapper

# Each of these methods of CheckpointHook deletes old files, saves, and may move `last_checkpoint`.
SAVE_REGULAR, SAVE_BEST = '_save_checkpoint', '_save_best_checkpoint'
# With `published_keys`, this one loads a checkpoint that the run has saved.
PUBLISH = '_publish_model'
# What a Runner does between `before_run` and its loop.
PREPARATIONS = ('_init_model_weights', 'load_or_resume', '_maybe_compile')
# OneCycleLR's state holds one of these functions.
ANNEALINGS = ('_annealing_cos', '_annealing_linear')


def set_iteration_count(wrapper: OptimWrapper, count: int) -> None:
    """The count that decides when an accumulation window ends. `inner_count` reads it."""
    wrapper._inner_count = count


def rewind(sampler: InfiniteSampler) -> None:
    sampler.indices = sampler._indices_of_rank()


def started_iterator(loop: Any) -> Any:
    """The iteration-based loop makes its loader's iterator before any hook is called."""
    return getattr(getattr(loop, 'dataloader_iterator', None), '_iterator', None)
