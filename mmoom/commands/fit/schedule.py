"""Rescale a config's iteration counts, so that they cover the same number of samples."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

_LOOP_COUNTS = ('max_iters', 'val_interval', 'dynamic_intervals')
_SCHEDULER_COUNTS = ('begin', 'end', 'milestones', 'T_max', 'step_size', 'periods', 'total_steps')


def rescaled_schedule(
    config: Mapping[str, Any], stretch: float, lr_factor: float
) -> dict[str, Any]:
    """The options that must change for a run with `stretch` times as many iterations."""
    changes = []
    for path, part, keys in _iteration_settings(config):
        for key in keys:
            if part.get(key):
                changes.append((f'{path}.{key}', part[key], _scaled_count(part[key], stretch)))
    for path, scheduler in _schedulers(config):
        kind = str(scheduler.get('type'))
        if 'Exponential' in kind and not scheduler.get('by_epoch', True):
            gamma = scheduler['gamma']
            changes.append((f'{path}.gamma', gamma, gamma ** (1 / stretch)))
        if 'LR' in kind or scheduler.get('param_name') == 'lr':
            for key in ('eta_min', 'eta_max'):
                if isinstance(scheduler.get(key), (int, float)):
                    changes.append((f'{path}.{key}', scheduler[key], scheduler[key] * lr_factor))
    return {key: new for key, old, new in changes if new != old}


def _iteration_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    loop = config['train_cfg']
    if 'max_iters' in loop:
        yield 'train_cfg', loop, (*_LOOP_COUNTS, *['val_begin'] * (loop.get('val_begin', 1) > 1))
    for path, scheduler in _schedulers(config):
        if not scheduler.get('by_epoch', True):
            yield path, scheduler, _SCHEDULER_COUNTS
    checkpoint = (config.get('default_hooks') or {}).get('checkpoint') or {}
    if not checkpoint.get('by_epoch', True):
        yield 'default_hooks.checkpoint', checkpoint, ('interval', 'save_begin')


def _schedulers(config: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    schedulers = config.get('param_scheduler') or []
    if isinstance(schedulers, dict):
        return [('param_scheduler', schedulers)]
    return [(f'param_scheduler.{index}', one) for index, one in enumerate(schedulers)]


def _scaled_count(count: Any, stretch: float) -> Any:
    if isinstance(count, (list, tuple)):
        return type(count)(_scaled_count(one, stretch) for one in count)
    return max(1, round(count * stretch)) if count > 0 else count  # -1 means never
