"""Rounds of DDP that are hard to finish. Each function runs on all ranks at once."""

import math

import pytest
import torch
import torch.distributed as dist
from mmengine.registry import MODELS
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom import Guard, TrainingStopped
from mmoom.distributed.group import current_peers
from mmoom.distributed.replicas import replicas_for
from tests.support import devices, faults
from tests.support.distributed import SyncCentre, train, window
from tests.support.runs import ALL_HOOKS, assert_same
from tests.support.small import network
from tests.support.toy import Toy


@MODELS.register_module(force=True)
class InputGradients(Toy):
    """As in adversarial training, backward goes on after the last parameter."""

    def __init__(self, synced=False):
        super().__init__(dropout=0.0)
        self.entry = nn.Sequential(nn.Tanh(), *[SyncCentre()] * synced, nn.Tanh())

    def forward(self, inputs, data_samples, mode):
        return super().forward(self.entry(inputs.clone().requires_grad_()), data_samples, mode)


def fails_after_the_last_bucket(folder, at, rank, synced=False, ddp=None, counts=1):
    """With `synced`, the other rank is at a collective that comes after its last bucket."""
    model, settings = dict(type='InputGradients', synced=synced), dict(iters=6, **window(counts))
    failure = dict(backward=True, times=1, rank=rank)
    fault = faults.Inject(f'entry.{1 + synced}', at, faults.fail_allocation, **failure)
    run = train(folder, model, [*ALL_HOOKS, fault], ddp, **settings)
    assert fault.fired == len(at) * (rank in (None, dist.get_rank()))
    assert_same(run.weights, train(folder, model, [], ddp, **settings).weights)


@MODELS.register_module(force=True)
class Embedded(Toy):
    def __init__(self, bags, synced):
        super().__init__(dropout=0.0)
        self.table = (nn.EmbeddingBag if bags else nn.Embedding)(32, 3, sparse=True)
        self.entry = nn.Tanh()
        for block in self.backbone if synced else ():
            block.append(SyncCentre())

    def forward(self, inputs, data_samples, mode):
        rows = self.table(torch.tensor([[sample.img_id % 32] for sample in data_samples]))
        inputs = self.entry(inputs.clone().requires_grad_()) + rows.reshape(-1, 3, 1, 1)
        return super().forward(inputs, data_samples, mode)


def sparse_gradients(folder, fault, at, bags=False, synced=False, ddp=None, counts=1):
    def run(*hooks):
        optim = dict(accumulative_counts=counts, optimizer=dict(type='SGD', lr=0.1))
        model = dict(type='Embedded', bags=bags, synced=synced)
        return train(folder, model, hooks, ddp, iters=6, optim=optim)

    module, change, backward = dict(
        nan=('head', lambda values: values * math.nan, False),
        forward=('head', faults.fail_allocation, False),
        backward=('backbone.2.0', faults.fail_allocation, True),
        late=('entry', faults.fail_allocation, True),
    )[fault]
    times = math.inf if fault == 'nan' else 1
    injected = faults.Inject(module, at, change, backward=backward, times=times, rank=1)
    expected = run(*[faults.Omit(at)] * (fault == 'nan')).weights
    assert_same(run(*ALL_HOOKS, injected).weights, expected, atol=1e-6)
    assert bool(injected.fired) == bool(dist.get_rank())


def skipping_unused_buckets(folder):
    options = dict(find_unused_parameters=True, skip_all_reduce_unused_params=True)
    model = DistributedDataParallel(network().to(devices.device()), **options)
    with pytest.raises(TrainingStopped) as raised:
        Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return str(raised.value)


def settled(folder, statuses):
    """What the ranks agree on, when rank 1 has each of these statuses."""
    model = DistributedDataParallel(network().to(devices.device()))
    replicas, agreed = replicas_for(model, current_peers()), []
    for status in statuses:
        with replicas.attempt(reduces=False):
            agreed.append(replicas.settle(status * dist.get_rank()))
    return agreed
