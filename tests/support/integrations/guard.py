"""A hand-written loop, with mmoom.Guard."""

from contextlib import nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom import Guard
from tests.support import devices
from tests.support.integrations import job as jobs


def train(job):
    net = job.net().to(devices.device())
    fit(job, net, DistributedDataParallel(net) if jobs.world_size() > 1 else net)
    return net.state_dict()


def fit(job, net, model):
    optimizer = jobs.optimizer_for(net.parameters())
    options = dict(accumulate=jobs.WINDOW, clip_grad_norm=jobs.CLIP, log_dir=job.folder)
    guard = Guard(model, optimizer, **options, **job.options) if job.is_guarded else None
    for index, batch in enumerate(job.batches()):
        job.before_batch(index)
        batch, closes = [one.to(devices.device()) for one in batch], jobs.closes_window(index)
        if guard:
            guard.step(model, *batch)
            continue
        if index not in job.omit:
            with nullcontext() if closes or model is net else model.no_sync():
                (model(*batch) / jobs.WINDOW).backward()
        elif closes:
            jobs.average_gradients(net.parameters())
        if closes and net.head.bias.grad is not None:
            nn.utils.clip_grad_norm_(net.parameters(), jobs.CLIP)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
