"""Short runs through mmengine's real Runner."""

import functools
import importlib
import itertools
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

import mmoom  # noqa: F401 (registers the hooks)
from mmoom.events.file import read_events
from mmoom.utils.patching import entered
from tests.support import data, devices, faults, toy, zoo  # noqa: F401 (they register types)

devices.set_up()  # for benchmarks and scripts. Under pytest it has already run.

ALL_HOOKS = [dict(type=name) for name in ('NaNSkipHook', 'AutoBatchHook', 'MemoryLeakHook')]
DIVERGENCE = dict(type='DivergenceHook')
EXACT = dict(type='AutoBatchHook', exact_only=True)
_NAMES = itertools.count()


class Call(Hook):
    """A hook made of functions: Call(before_train=lambda runner: ...)."""

    def __init__(self, priority='NORMAL', **stages):
        self.priority = priority
        for stage, function in stages.items():
            setattr(self, stage, lambda runner, _function=function, **_: _function(runner))


@dataclass
class Run:
    runner: Runner

    @property
    def model(self):
        return getattr(self.runner.model, 'module', self.runner.model)

    @property
    def weights(self):
        """Parameters and buffers."""
        return self.model.state_dict()

    @property
    def optimizer_state(self):
        state = self.runner.optim_wrapper.optimizer.state_dict()['state']
        return {f'{i}.{k}': torch.as_tensor(v) for i in state for k, v in state[i].items()}

    @property
    def log(self):
        return ''.join(path.read_text() for path in Path(self.runner.log_dir).glob('*.log'))

    def events(self, kind, action=None):
        path = Path(self.runner.log_dir) / 'mmoom' / f'events_rank{self.runner.rank}.jsonl'
        events = read_events(path) if path.exists() else []
        return [e for e in events if e['kind'] == kind and action in (None, e['action'])]


def without_collect_env():
    """Describing the machine starts compilers, which takes longer than most of these runs."""
    names = [one for one in ('runner.runner', '_strategy.base') if f'mmengine.{one}' in sys.modules]
    return entered(mock.patch(f'mmengine.{name}.collect_env', dict) for name in names)


def build(
    model,
    hooks=(),
    *,
    work_dir,
    iters=4,
    epochs=None,
    batch=2,
    size=None,
    changes=None,
    dataset=None,
    optim=None,
    workers=0,
    val=None,
    val_interval=None,
    world_size=1,
    runner_type=Runner,
    **runner_args,
):
    """A Run that has not started. Iteration i of one process gets samples i * batch onward.

    model: 'toy', a name in zoo.MODELS, or a model config that needs no toolbox.
    iters: the run's length, or with `epochs` that of one epoch.
    changes, dataset, optim: arguments for the model, Rectangles and the optimizer wrapper.
    val: dict(length=, batch=, ...) adds validation and test loops.
    """
    toolbox = None
    if model == 'toy':
        model = dict(type='Toy', **(changes or {}))
    elif isinstance(model, str):
        toolbox, model = zoo.narrowed(model, changes)
        importlib.import_module(f'{toolbox}.utils').register_all_modules(False)
    size = size or (128 if toolbox else 16)

    def loader(batch, collate='pseudo_collate', **arguments):
        return dict(
            batch_size=batch,
            num_workers=workers,
            persistent_workers=workers > 0,
            sampler=dict(type='DefaultSampler', shuffle=False),
            collate_fn=dict(type=collate),
            dataset=data.Rectangles(**{'size': size, 'toolbox': toolbox, **arguments}),
        )

    length = dict(max_epochs=epochs) if epochs else dict(max_iters=iters)
    arguments = dict(
        train_dataloader=loader(
            batch,
            'yolov5_collate' if toolbox == 'mmyolo' else 'pseudo_collate',
            **{'length': iters * batch * world_size, **(dataset or {})},
        ),
        train_cfg=dict(
            by_epoch=bool(epochs), val_interval=val_interval or (1 if epochs else iters), **length
        ),
        optim_wrapper={
            'type': 'OptimWrapper',
            'optimizer': dict(type='SGD', lr=1e-3, momentum=0.9, weight_decay=1e-4),
            **(optim or {}),
        },
        default_hooks=dict(checkpoint=None, logger=dict(type='LoggerHook', interval=1)),
        log_processor=dict(by_epoch=bool(epochs)),
        custom_hooks=[dict(hook) if isinstance(hook, dict) else hook for hook in hooks],
        randomness=dict(seed=0),
        default_scope=toolbox or 'mmengine',
        experiment_name=f'run{next(_NAMES)}',
    )
    for phase in ('val', 'test') if val else ():
        arguments[f'{phase}_dataloader'] = loader(**{'length': 4, 'batch': 2, **val})
        arguments[f'{phase}_evaluator'] = dict(type='Predictions')
        arguments[f'{phase}_cfg'] = {}
    with without_collect_env():
        return Run(runner_type(model, work_dir=str(work_dir), **{**arguments, **runner_args}))


def train(*args, **kwargs):
    run = build(*args, **kwargs)
    is_guarded = any(type(hook).__module__.startswith('mmoom.') for hook in run.runner.hooks)
    # Without the hooks, mmengine 0.10 can't read its own checkpoints on torch 2.6 or later.
    trusting = mock.patch('torch.load', functools.partial(torch.load, weights_only=False))
    with nullcontext() if is_guarded else trusting:
        run.runner.train()
    return run


def stock_and_capped(train, model, share, hooks=(EXACT,), **settings):
    free = faults.Cap()
    stock = train(model, [free], **settings)
    cap = faults.Cap(free.meter.peak * share)
    return stock, train(model, [*hooks, cap], **settings)


def assert_same(actual, expected, atol=0.0, rtol=0.0):
    """Two dicts of tensors are finite and equal: bit for bit, unless a tolerance is given."""
    assert expected and all(torch.isfinite(value).all() for value in expected.values())
    torch.testing.assert_close(
        dict(actual), dict(expected), rtol=rtol, atol=atol, check_device=False
    )
