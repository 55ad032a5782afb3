"""Unusual but healthy ways to train a small network, through the real Runner."""

import copy
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.registry import OPTIMIZERS
from torch import nn

from tests.support import runs
from tests.support.runs import Call

TRUTH = torch.randn(8, generator=torch.Generator().manual_seed(99))
CENTRES = 2 * torch.randn(4, 8, generator=torch.Generator().manual_seed(7))
ADAM, SGD = dict(type='Adam', lr=0.01, eps=1e-12), dict(type='SGD', lr=0.01, momentum=0.9)


class Network(BaseModel):
    """Whole-number targets are classes. Each task has its own head on one trunk."""

    def __init__(self, weight=1.0, offset=0.0, extra=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(8, 32), extra(), nn.ReLU())
        self.heads = nn.ModuleList(nn.Linear(32, 4) for _ in range(2))
        self.weight, self.offset = weight, offset

    def forward(self, inputs, targets, task=0, mode='loss'):
        scores = self.heads[task](self.trunk(inputs))
        is_a_class = not targets.is_floating_point()
        loss = F.cross_entropy(scores, targets) if is_a_class else F.mse_loss(scores[:, 0], targets)
        return dict(loss=self.weight * loss + self.offset)


def regression(at, rng, size=16):
    inputs = torch.randn(size, 8, generator=rng)
    return dict(inputs=inputs, targets=inputs @ TRUTH + inputs[:, 0].sin())


def classes(count, size=16):
    def batch(at, rng):
        labels = torch.randint(count(at), (size,), generator=rng)
        labels[0] = count(at) - 1 if count(at) == 4 else labels[0]
        noise = 0.3 * torch.randn(size, 8, generator=rng)
        return dict(inputs=CENTRES[labels] + noise, targets=labels)

    return batch


def scaled(field, factor):
    def batch(at, rng):
        found = regression(at, rng)
        return dict(found, **{field: found[field] * factor(at, rng)})

    return batch


def rare_task(at, rng):
    if at % 12 < 11 or at < 40:
        return classes(lambda _: 3)(at, rng)
    return dict(scaled('targets', lambda *_: 8)(at, rng), task=1)


def heavy_tail(*shape):
    return lambda at, rng: (3 * torch.randn(shape, generator=rng)).exp()


def at(iteration, change):
    def maybe(runner):
        if runner.iter in ([iteration] if isinstance(iteration, int) else iteration):
            change(runner.model)

    return Call(before_train_iter=maybe)


def rate(schedule):
    def set_rate(runner):
        runner.optim_wrapper.optimizer.param_groups[0]['lr'] = schedule(runner.iter)

    return Call(before_train_iter=set_rate)


@dataclass
class Recipe:
    batch: Any = regression
    optimizer: Any = field(default_factory=lambda: ADAM)
    hooks: Any = ()
    model: Any = Network
    iters: int = 160
    optim: Any = field(default_factory=dict)

    def train(self, folder, hooks=(), **settings):
        batches = [self.batch(i, torch.Generator().manual_seed(i)) for i in range(self.iters)]
        return runs.train(
            copy.deepcopy(self.model()),
            [*self.hooks, *hooks],
            work_dir=folder,
            iters=self.iters,
            optim=dict(optimizer=dict(self.optimizer), **self.optim),
            train_dataloader=torch.utils.data.DataLoader(batches, collate_fn=lambda one: one[0]),
            **{'default_hooks': dict(checkpoint=None, logger=None), **settings},
        )


def error_of(run):
    batch = regression(0, torch.Generator().manual_seed(-1), 500)
    scores = run.model.heads[0](run.model.trunk(batch['inputs'].to(run.model.heads[0].weight)))
    return F.mse_loss(scores[:, 0].cpu(), batch['targets']).item()


@functools.lru_cache(maxsize=None)
def converged():
    model = Network()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(300):
        optimizer.zero_grad()
        model(**classes(lambda _: 3)(step, torch.Generator().manual_seed(-step)))['loss'].backward()
        optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    return model


@OPTIMIZERS.register_module(force=True)
class Langevin(torch.optim.Adam):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]['params']:
            parameter.add_(torch.randn_like(parameter), alpha=1e-4)


class Consistent(Network):
    """A blank model is the best one for this loss."""

    def forward(self, inputs, **_):
        first, second = (self.heads[0](self.trunk(view)) for view in (inputs, inputs + 0.01))
        return dict(loss=F.mse_loss(first, second))


class WarmingUp(Network):
    def forward(self, **batch):
        hub = MessageHub.get_current_instance()
        hub.update_info('steps', steps := hub.runtime_info.get('steps', 0) + 1)
        return dict(loss=super().forward(**batch)['loss'] * min(steps / 150, 1))


class OnImages(Network):
    def forward(self, inputs, targets, **_):
        return super().forward(inputs.mean(1), targets)


def images(factor):
    def batch(at, rng):
        inputs = torch.rand(4, 8, 8, generator=rng) * factor(at)
        return dict(inputs=inputs, targets=inputs.mean(1) @ TRUTH)

    return batch


def _prune(model):
    weight = model.trunk[0].weight.data
    weight.mul_(weight.abs() > weight.abs().flatten().quantile(0.9))


def _clip(model):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.5, 0.5)


def _spoil(model):
    model.heads[0].weight.data.normal_(0, 30)


def _weight(value):
    return lambda model: setattr(model, 'weight', value)


_NEW_CLASS = classes(lambda at: 3 + (at % 20 == 19), size=2)
_SECOND_STAGE = classes(lambda at: 3 + (at >= 60))
_FROZEN_AT_FIRST = [
    at(0, lambda model: model.trunk.requires_grad_(False)),
    at(80, lambda model: model.trunk.requires_grad_(True)),
]
_WITH_NORM = functools.partial(Network, extra=lambda: nn.BatchNorm1d(32))
_RESTARTS = rate(lambda at: 0.06 * (1 + math.cos(math.pi * (at % 90) / 90)) / 2)
HEALTHY = {
    'a new class in 1 batch of 20': Recipe(_NEW_CLASS, model=converged),
    'the same with SGD': Recipe(_NEW_CLASS, SGD, model=converged),
    'the same with accumulation': Recipe(
        _NEW_CLASS, model=converged, optim=dict(accumulative_counts=3)
    ),
    'a curriculum of classes': Recipe(_SECOND_STAGE, model=converged),
    'a curriculum with SGD': Recipe(_SECOND_STAGE, SGD, model=converged),
    'a curriculum of larger targets': Recipe(scaled('targets', lambda at, _: 1 + 30 * (at > 80))),
    'a curriculum of larger inputs, with BatchNorm': Recipe(
        scaled('inputs', lambda at, _: 1 + 100 * (at > 80)), model=_WITH_NORM
    ),
    'a rare task with a larger loss': Recipe(rare_task),
    'the same with clipping and dropout': Recipe(
        rare_task,
        SGD,
        model=functools.partial(Network, extra=nn.Dropout),
        optim=dict(clip_grad=dict(max_norm=1)),
    ),
    'heavy-tailed targets': Recipe(scaled('targets', heavy_tail(16))),
    'heavy-tailed inputs': Recipe(scaled('inputs', heavy_tail(16, 1))),
    'unfreezing': Recipe(hooks=_FROZEN_AT_FIRST),
    'warm restarts': Recipe(hooks=[_RESTARTS], iters=250),
    'a converged model at a high rate': Recipe(
        classes(lambda _: 3, size=2), dict(ADAM, lr=0.1), model=converged
    ),
    'a leap in a loss weight': Recipe(hooks=[at(80, _weight(1000.0))]),
    'a loss weight that starts near 0': Recipe(hooks=[at(0, _weight(1e-8)), at(30, _weight(1.0))]),
    'a loss times 1e-4': Recipe(rare_task, model=functools.partial(Network, 1e-4)),
    'a loss times 1e4': Recipe(rare_task, model=functools.partial(Network, 1e4)),
    'a loss that becomes negative': Recipe(model=functools.partial(Network, offset=-2.0)),
    'a head that is reset': Recipe(hooks=[at(80, lambda model: model.heads[0].reset_parameters())]),
    'a head that gets large random weights': Recipe(hooks=[at(60, _spoil)]),
    'an optimizer that adds noise': Recipe(rare_task, dict(ADAM, type='Langevin')),
    'a consistency loss with warm restarts': Recipe(hooks=[_RESTARTS], model=Consistent, iters=250),
    'a dark first batch': Recipe(
        images(lambda at: 0.04 if at < 12 else torch.tensor([1, 0.04, 0.04, 0.04]).view(4, 1, 1)),
        model=OnImages,
    ),
    'a brighter source': Recipe(
        images(lambda at: torch.tensor([1 + 29 * (at % 15 == 14), 1, 1, 1]).view(4, 1, 1)),
        model=OnImages,
    ),
    'a model that counts in the message hub': Recipe(rare_task, model=WarmingUp),
    'pruning': Recipe(hooks=[at(80, _prune)]),
    'weight clipping': Recipe(rare_task, hooks=[at(range(160), _clip)]),
}
