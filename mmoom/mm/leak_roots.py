"""Where in a Runner to look for a leak, under names that a config's author knows."""

from __future__ import annotations

from typing import Any

from mmengine.runner import BaseLoop, Runner

from mmoom.mm.model import unwrapped


def roots_of(runner: Runner) -> dict[str, Any]:
    roots = dict(model=unwrapped(runner.model), dataset=runner.train_dataloader.dataset)
    for hook in runner.hooks:
        name = type(hook).__name__
        roots[f'{name}#{len(roots)}' if name in roots else name] = hook
    # `runner.val_loop` would build a loop that is still a config.
    for loop in vars(runner).values():
        if isinstance(loop, BaseLoop) and hasattr(loop, 'evaluator'):
            phase = 'test' if 'val_evaluator' in roots else 'val'
            roots[f'{phase}_evaluator'] = loop.evaluator
            roots[f'{phase}_dataset'] = loop.dataloader.dataset
    return dict(
        roots,
        message_hub=runner.message_hub,
        optim_wrapper=runner.optim_wrapper,
        visualizer=runner.visualizer,
        runner=runner,
    )
