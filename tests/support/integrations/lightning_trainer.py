"""Lightning's Trainer, with GuardCallback."""

import os
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback

from mmoom.lightning import GuardCallback
from tests.support import devices
from tests.support.integrations import job as jobs


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        return self.net(*batch)

    def configure_optimizers(self):
        return jobs.optimizer_for(self.parameters())


def build(folder, callbacks, **arguments):
    defaults = dict(
        accelerator=devices.device().type,
        devices=1,
        max_epochs=1,
        accumulate_grad_batches=jobs.WINDOW,
        gradient_clip_val=jobs.CLIP,
        logger=False,
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if jobs.world_size() > 1:  # each process is a node, as they all have local rank 0
        defaults.update(strategy='ddp', num_nodes=jobs.world_size(), use_distributed_sampler=False)
    return lightning.Trainer(callbacks=callbacks, **{**defaults, **arguments})


def loader_of(batches):
    samples = [sample for batch in batches for sample in zip(*batch)]
    return torch.utils.data.DataLoader(samples, len(batches[0][0]))


def omitting(trainer, batches):
    """As if `training_step` had returned None, which Lightning refuses under DDP."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    step = loop._training_step

    def training_step(arguments):
        index = trainer.fit_loop.epoch_loop.batch_idx
        if index not in batches:
            return step(arguments)
        if jobs.closes_window(index):
            jobs.average_gradients(trainer.lightning_module.parameters())
        return loop.output_result_cls(None)

    loop._training_step = training_step


def fit(job, module, callbacks=(), **arguments):
    before = LambdaCallback(on_train_batch_start=lambda *args: job.before_batch(args[-1]))
    callbacks = [before, *callbacks, *[GuardCallback(**job.options)] * job.is_guarded]
    with mock.patch.dict(os.environ, NODE_RANK=str(jobs.rank())):
        trainer = build(job.folder, callbacks, **arguments)
        omitting(trainer, job.omit)
        trainer.fit(module, loader_of(job.batches()))
    return trainer


def train(job):
    net = job.net()
    fit(job, Module(net))
    return net.state_dict()
