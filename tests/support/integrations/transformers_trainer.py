"""Hugging Face's Trainer, with GuardCallback."""

import os
from unittest import mock

import accelerate
import torch
import transformers

from mmoom.transformers import GuardCallback
from tests.support import devices
from tests.support.integrations import job as jobs


class Model(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, rows, labels):
        return dict(loss=self.net(rows, labels))


class Trainer(transformers.Trainer):
    """Its dataset is a list of batches. As a reference, it leaves out those in `omit`."""

    omit = ()

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 1, collate_fn=lambda one: one[0])

    def training_step(self, model, inputs, *args, **kwargs):
        if inputs['index'] not in self.omit:
            inputs = {name: one for name, one in inputs.items() if name != 'index'}
            return super().training_step(model, inputs, *args, **kwargs)
        if self.accelerator.sync_gradients:
            jobs.average_gradients(model.parameters())
        return torch.zeros((), device=self.args.device)


class BeforeBatch(transformers.TrainerCallback):
    def __init__(self, call):
        self.call, self.index = call, 0

    def on_step_begin(self, *_, **__):
        self.call(self.index)

    def on_substep_end(self, *_, **__):
        self.index += 1
        self.call(self.index)

    def on_step_end(self, *_, **__):
        self.index += 1


def build(folder, model, batches, callbacks, kind=Trainer, **arguments):
    for state in (accelerate.state.AcceleratorState, accelerate.state.GradientState):
        state._reset_state()
    accelerate.PartialState._reset_state()
    defaults = dict(
        use_cpu=devices.name() == 'cpu',
        num_train_epochs=1,
        gradient_accumulation_steps=jobs.WINDOW,
        max_grad_norm=jobs.CLIP,
        learning_rate=0.01,
        optim='adamw_torch',
        logging_steps=1,
        save_strategy='no',
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    several = dict(LOCAL_WORLD_SIZE=str(jobs.world_size())) if jobs.world_size() > 1 else {}
    with mock.patch.dict(os.environ, several):  # TrainingArguments also writes to it
        args = transformers.TrainingArguments(str(folder), **{**defaults, **arguments})
        dataset = [dict(batch, index=index) for index, batch in enumerate(batches)]
        trainer = kind(model, args, train_dataset=dataset, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trainer_for(job, net, wrap=Model, **arguments):
    callbacks = [BeforeBatch(job.before_batch), *[GuardCallback(**job.options)] * job.is_guarded]
    batches = [dict(rows=rows, labels=labels) for rows, labels in job.batches()]
    trainer = build(job.folder, wrap(net), batches, callbacks, **arguments)
    trainer.omit = job.omit
    return trainer


def train(job):
    net = job.net()
    trainer_for(job, net).train()
    return net.state_dict()
