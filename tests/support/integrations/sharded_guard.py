"""A hand-written loop over a sharded model, with mmoom.Guard."""

from tests.support import devices
from tests.support.integrations import guard, sharding


def train(job):
    net = sharding.shard(job.net().to(devices.device()))
    guard.fit(job, net, net)
    return sharding.shards_of(net)
