"""Every private mmengine name that the hooks use. A test fails if one changes."""

from __future__ import annotations

from typing import Any, NamedTuple

from mmengine.dataset import InfiniteSampler
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

# Each of these methods of CheckpointHook deletes old files, saves, and may move `last_checkpoint`.
SAVE_REGULAR, SAVE_BEST = '_save_checkpoint', '_save_best_checkpoint'
# With `published_keys`, this one loads a checkpoint that the run has saved.
PUBLISH = '_publish_model'
# What a Runner does between `before_run` and its loop.
PREPARATIONS = ('_init_model_weights', 'load_or_resume', '_maybe_compile')
# Only `train` calls this one, before it loads a checkpoint.
BEFORE_TRAINING = PREPARATIONS[0]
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


def number_of_pass(loop: Any) -> int:
    """The iteration-based loop starts its loader again when that ends."""
    return getattr(getattr(loop, 'dataloader_iterator', None), '_epoch', 0)


def go_on_with(loop: Any, iterator: Any, pass_number: int) -> None:
    loop.dataloader_iterator._iterator, loop.dataloader_iterator._epoch = iterator, pass_number


def set_place(loop: Any, iteration: int, epoch: int) -> None:
    loop._iter, loop._epoch = iteration, epoch


def set_max_iters(loop: Any, count: int) -> None:
    loop._max_iters = count


def accumulation_steps(wrapper: OptimWrapper) -> int:
    return getattr(wrapper, '_accumulative_counts', 1)


def vis_backends(runner: Runner) -> list[Any]:
    """`get_backend` needs their names, which a config may choose."""
    return list(getattr(runner.visualizer, '_vis_backends', {}).values())


class ResumeRequest(NamedTuple):
    """`is_open`: no checkpoint has been loaded, after which a Runner would load no other."""

    is_made: bool
    is_open: bool
    file: str | None


def resume_request(runner: Runner) -> ResumeRequest:
    """A FlexibleRunner's `resume` may be the file itself."""
    file = runner._resume if isinstance(runner._resume, str) else runner._load_from
    return ResumeRequest(bool(runner._resume), not runner._has_loaded, file)


def ask_to_resume(runner: Runner, checkpoint: str) -> None:
    runner._resume, runner._has_loaded, runner._load_from = True, False, checkpoint
