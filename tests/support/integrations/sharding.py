"""What the drivers of a sharded model share. Importing it skips a test that can't run FSDP2."""

import pytest
import torch

from mmoom.utils.torch_private import local_shard
from tests.support import devices
from tests.support.integrations import job as jobs
from tests.support.sharded import mesh_of

if torch.__version__ < '2.13' or devices.name() == 'simulated':
    pytest.skip('it needs torch 2.13, and a real device', allow_module_level=True)


def shard(net, *outer, mesh=None):
    """`outer`: modules around the network, to be sharded last."""
    from torch.distributed.fsdp import fully_shard

    for module in [*net.blocks, net, *outer]:
        fully_shard(module, mesh=mesh or mesh_of(jobs.world_size()))
    return net


def shards_of(net):
    return {name: local_shard(tensor) for name, tensor in net.state_dict().items()}
