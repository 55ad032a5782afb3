"""Lightning's Trainer with FSDP2 in ModelParallelStrategy, and GuardCallback."""

from lightning.pytorch.strategies import ModelParallelStrategy

from tests.support.integrations import job as jobs
from tests.support.integrations import lightning_trainer, sharding


class Module(lightning_trainer.Module):
    def configure_model(self):
        sharding.shard(self.net, mesh=self.device_mesh['data_parallel'])


def train(job):
    net = job.net()
    strategy = ModelParallelStrategy(data_parallel_size=jobs.world_size(), tensor_parallel_size=1)
    lightning_trainer.fit(job, Module(net), strategy=strategy)
    return sharding.shards_of(net)
