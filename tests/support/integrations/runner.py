"""mmengine's Runner, with the hooks."""

import itertools
from unittest import mock

import torch
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from tests.support import devices, faults
from tests.support.integrations import job as jobs
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call

_NAMES = itertools.count()


class Model(BaseModel):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, rows, labels, mode):
        return dict(loss=self.net(rows, labels))


def loader_for(job):
    samples = [
        dict(rows=rows, labels=labels) for batch in job.batches() for rows, labels in zip(*batch)
    ]
    return torch.utils.data.DataLoader(samples, jobs.SIZE)


def hooks_for(job):
    hooks = [*map(dict, ALL_HOOKS), dict(DIVERGENCE)] if job.is_guarded else [faults.Omit(job.omit)]
    return [*hooks, Call(before_train_iter=lambda runner: job.before_batch(runner.iter))]


def train(job):
    net = job.net()
    model = Model(net).to(devices.device())
    optimizer = jobs.optimizer_for(net.parameters())
    with mock.patch('mmengine.runner.runner.collect_env', dict):  # it starts compilers
        runner = Runner(
            MMDistributedDataParallel(model) if jobs.world_size() > 1 else model,
            str(job.folder),
            train_dataloader=loader_for(job),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            optim_wrapper=OptimWrapper(optimizer, jobs.WINDOW, dict(max_norm=jobs.CLIP)),
            default_hooks=dict(checkpoint=None),
            custom_hooks=hooks_for(job),
            randomness=dict(seed=0),
            launcher='pytorch' if jobs.world_size() > 1 else 'none',
            log_level='WARNING',
            experiment_name=f'contract{next(_NAMES)}',
        )
    runner.train()
    return net.state_dict()
