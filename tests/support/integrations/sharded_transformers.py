"""Hugging Face's Trainer with a model that was sharded at load time, and GuardCallback.

accelerate's own FSDP plugin needs a GPU. With either, a window is reduced only in its last batch.
"""

import transformers
from transformers.distributed import DistributedConfig

from tests.support import devices
from tests.support.integrations import job as jobs
from tests.support.integrations import sharding, transformers_trainer


class Model(transformers_trainer.Model):
    """It has the marks that `from_pretrained(distributed_config=...)` leaves."""

    is_distributed_loading_by_transformers = _is_fsdp_managed_module = True

    def __init__(self, net):
        super().__init__(net)
        self.config = transformers.PretrainedConfig()
        self.config.distributed_config = DistributedConfig(fsdp_size=jobs.world_size())
        sharding.shard(net, self)


class Trainer(transformers_trainer.Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        if inputs['index'] + 1 in self.omit:  # the reference's window ends here
            model.set_requires_gradient_sync(True)
        return super().training_step(model, inputs, *args, **kwargs)


def train(job):
    net = job.net().to(devices.device())
    transformers_trainer.trainer_for(job, net, Model, kind=Trainer).train()
    return sharding.shards_of(net)
