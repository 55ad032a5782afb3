"""The config's batch size and learning rate, and equivalent options for another batch size."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

_LOOP_COUNTS = ('max_iters', 'val_interval', 'dynamic_intervals')
_SCHEDULER_COUNTS = ('begin', 'end', 'milestones', 'T_max', 'step_size', 'periods', 'total_steps')


class BatchAndLR:
    """per_update: the samples of one optimizer update, on one GPU.
    follows_gradient_scale: true for SGD. Adam and similar optimizers don't depend on that scale.
    """

    def __init__(self, config: Mapping[str, Any], gpus: int = 1) -> None:
        for key in ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper'):
            if not isinstance(config.get(key), dict):
                raise ValueError(f'the config has no {key}, so there is no training to measure.')
        if config.get('strategy'):
            raise ValueError("the config has a strategy, and only mmengine's Runner is measured.")
        self.config, self.gpus = config, gpus
        self.batch: int = config['train_dataloader'].get('batch_size', 1)
        accumulation = config['optim_wrapper'].get('accumulative_counts', 1)
        for name, value in (('batch_size', self.batch), ('accumulative_counts', accumulation)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f'{name} must be a whole number above 0, not {value!r}.')
        self.per_update: int = self.batch * accumulation

        optimizer = config['optim_wrapper'].get('optimizer')
        if not isinstance(optimizer, Mapping) or not isinstance(optimizer.get('lr'), (int, float)):
            raise ValueError('the config must give optim_wrapper.optimizer.lr as a number.')
        self._optimizer, kind = optimizer, optimizer.get('type', '')
        self.follows_gradient_scale = 'SGD' in str(getattr(kind, '__name__', kind))
        scaling = config.get('auto_scale_lr') or {}
        self.tuned_for: int | None = scaling.get('base_batch_size')
        self.scales_itself = bool(self.tuned_for and scaling.get('enable'))

    def largest_divisor(self, most: int) -> int:
        return max(n for n in range(1, min(most, self.per_update) + 1) if not self.per_update % n)

    def accumulation_for(self, batch: int) -> int:
        return max(1, round(self.per_update / batch))

    def options_for(self, batch: int, loss_is_summed: bool) -> dict[str, Any]:
        """The learning rate scales linearly with the number of samples per update."""
        accumulation = self.accumulation_for(batch)
        factor = batch * accumulation / self.per_update
        options: dict[str, Any] = {
            'train_dataloader.batch_size': batch,
            'optim_wrapper.accumulative_counts': accumulation,
        }
        # Accumulation averages over steps, so a summed loss scales with the batch of one step.
        growth = batch / self.batch if loss_is_summed else 1
        options['optim_wrapper.optimizer.lr'] = self._optimizer['lr'] * factor / growth
        if self.scales_itself:
            # auto_scale_lr ignores accumulation, so apply it here, for the original batch size.
            options['optim_wrapper.optimizer.lr'] *= self.batch * self.gpus / (self.tuned_for or 1)
            options['auto_scale_lr.enable'] = False
        if growth != 1 and (decay := self._optimizer.get('weight_decay')):
            options['optim_wrapper.optimizer.weight_decay'] = decay * growth
        if growth != 1 and (clipping := self.config['optim_wrapper'].get('clip_grad')):
            for key in {'max_norm', 'clip_value'} & set(clipping):
                options[f'optim_wrapper.clip_grad.{key}'] = clipping[key] * growth
        return {**options, **rescaled_schedule(self.config, self.batch / batch, factor / growth)}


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
