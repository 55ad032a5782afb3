"""Where in a Runner to look for a leak, under names that a config's author knows."""

from __future__ import annotations

from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import BaseLoop, Runner


def roots_of(runner: Runner) -> dict[str, Any]:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    roots = dict(model=model, dataset=runner.train_dataloader.dataset)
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
