"""mmengine's Runner, with the hooks."""

import itertools

import torch
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from tests.support import devices, faults
from tests.support.integrations import job as jobs
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, without_collect_env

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


def hooks_for(job, omitting=faults.Omit):
    hooks = [*map(dict, ALL_HOOKS), dict(DIVERGENCE)] if job.is_guarded else [omitting(job.omit)]
    return [*hooks, Call(before_train_iter=lambda runner: job.before_batch(runner.iter))]


def run(job, model, wrapper, hooks, runner_type=Runner, **arguments):
    with without_collect_env():
        runner = runner_type(
            model,
            work_dir=str(job.folder),
            train_dataloader=loader_for(job),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            optim_wrapper=wrapper,
            default_hooks=dict(checkpoint=None),
            custom_hooks=hooks,
            randomness=dict(seed=0),
            launcher='pytorch' if jobs.world_size() > 1 else 'none',
            log_level='WARNING',
            experiment_name=f'contract{next(_NAMES)}',
            **arguments,
        )
    runner.train()


def wrapper_for(parameters, window=jobs.WINDOW):
    return OptimWrapper(jobs.optimizer_for(parameters), window, dict(max_norm=jobs.CLIP))


def train(job):
    net = job.net()
    model = Model(net).to(devices.device())
    wrapped = MMDistributedDataParallel(model) if jobs.world_size() > 1 else model
    run(job, wrapped, wrapper_for(net.parameters()), hooks_for(job))
    return net.state_dict()
