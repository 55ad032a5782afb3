"""Get a Runner's journal, its ranks, its EMA, and the objects to search for a leak."""

from __future__ import annotations

from datetime import timedelta
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from mmengine.model import BaseAveragedModel
from mmengine.optim import OptimWrapperDict
from mmengine.runner import BaseLoop, Runner, TestLoop
from torch import nn

from mmoom.distributed.group import DEFAULT_TIMEOUT, current_peers
from mmoom.distributed.peers import Peers
from mmoom.events.journal import Journal
from mmoom.integrations.mmengine.model_state import unwrapped

_JOURNALS: WeakKeyDictionary[Runner, Journal] = WeakKeyDictionary()


def journal_of(runner: Runner, phase: str = 'train', batch_idx: int = 0) -> Journal:
    """Return the runner's journal, set to the current iteration or evaluation batch."""
    if (journal := _JOURNALS.get(runner)) is None:
        journal = Journal(runner.logger, Path(runner.log_dir) / 'mmoom', runner.rank)
        _JOURNALS[runner] = journal
    journal.phase = phase
    journal.iteration = (runner.iter if phase == 'train' else batch_idx) + 1
    return journal


def peers_of(runner: Runner) -> Peers:
    """Every rank must call it at the same point. The timeout is the same as mmengine's."""
    timeout = runner.cfg.get('env_cfg', {}).get('dist_cfg', {}).get('timeout', DEFAULT_TIMEOUT)
    return current_peers(timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout))


def averages_of(runner: Runner) -> list[nn.Module]:
    held = (value for hook in runner.hooks for value in vars(hook).values())
    return [value for value in held if isinstance(value, BaseAveragedModel)]


def wrappers_of(runner: Runner) -> list[Any]:
    wrapper = runner.optim_wrapper
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def schedulers_of(runner: Runner) -> list[Any]:
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):
        return [one for several in schedulers.values() for one in several]
    return list(schedulers)


def loop_of(runner: Runner, phase: str) -> Any:
    """The loop that is running. Asking for another would build it."""
    return getattr(runner, f'{phase}_loop')


def loaders_of(loop: Any) -> list[Any]:
    """mmagic's MultiValLoop has a list of them, and a `dataloader` only once it has run."""
    return _one_or_several(loop, 'dataloader')


def has_list_of_loaders(loop: Any) -> bool:
    return isinstance(getattr(loop, 'dataloaders', None), list)


def batches_in(loop: Any) -> int:
    """mmagic's loops know that best, since a GAN's metrics bring samplers of their own."""
    return getattr(loop, 'total_length', None) or sum(map(len, loaders_of(loop)))


def numbered(name: str, items: list[Any]) -> dict[str, Any]:
    """The first has the plain name."""
    return {f'{name}{n + 1 if n else ""}': one for n, one in enumerate(items)}


def datasets_of(loop: Any) -> list[Any]:
    return [getattr(loader, 'dataset', None) for loader in loaders_of(loop)]


def roots_of(runner: Runner) -> dict[str, Any]:
    roots: dict[str, Any] = dict(model=unwrapped(runner.model))
    # `runner.val_loop` would build a loop that is still a config.
    loops = [loop for loop in vars(runner).values() if isinstance(loop, BaseLoop)]
    evaluators = {loop: _one_or_several(loop, 'evaluator') for loop in loops}
    for loop in loops:
        if not evaluators[loop]:
            roots.update(numbered('dataset', datasets_of(loop)))
    for hook in runner.hooks:
        name = type(hook).__name__
        roots[f'{name}#{len(roots)}' if name in roots else name] = hook
    for loop in loops:
        if evaluators[loop]:
            phase = 'test' if isinstance(loop, TestLoop) or 'val_evaluator' in roots else 'val'
            roots.update(numbered(f'{phase}_evaluator', evaluators[loop]))
            roots.update(numbered(f'{phase}_dataset', datasets_of(loop)))
    return dict(
        roots,
        message_hub=runner.message_hub,
        optim_wrapper=runner.optim_wrapper,
        visualizer=runner.visualizer,
        runner=runner,
    )


def _one_or_several(loop: Any, name: str) -> list[Any]:
    if isinstance(several := getattr(loop, f'{name}s', None), list):
        return several
    return [getattr(loop, name)] if hasattr(loop, name) else []
