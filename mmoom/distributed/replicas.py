"""Choose how the ranks keep together, by the way in which the model is spread over them."""

from __future__ import annotations

from contextlib import suppress

from torch import nn

from mmoom.distributed.ddp import ddp_replicas, is_ddp
from mmoom.distributed.fsdp import refuse_unknown_fsdp, sharded_replicas
from mmoom.distributed.fsdp_private import is_sharded_module
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import Peers, Replicas
from mmoom.distributed.separate import is_separate, separate_replicas
from mmoom.errors import TrainingStopped
from mmoom.utils.torch_private import local_shard

_FSDP1 = 'FullyShardedDataParallel'


def replicas_for(model: nn.Module, peers: Peers, has_several_optimizers: bool = False) -> Replicas:
    if any(kind.__name__ == _FSDP1 for one in model.modules() for kind in type(one).__mro__):
        raise TrainingStopped(
            f"mmoom can't roll back {_FSDP1} (FSDP1). Shard the model with fully_shard (FSDP2)."
        )
    refuse_unknown_fsdp(model)
    if any(map(is_sharded_module, model.modules())):
        if has_several_optimizers:
            raise TrainingStopped("mmoom can't guard fully_shard with several optimizers.")
        return sharded_replicas(model, peers)
    if is_separate(model) or (has_several_optimizers and is_ddp(model)):
        return separate_replicas(model, peers)
    if not isinstance(peers, GroupPeers):
        return _alone(model)
    if any(local_shard(one) is not one for one in model.parameters()):
        raise TrainingStopped(
            "mmoom can't guard tensor parallelism: some parameters are DTensors that fully_shard "
            "didn't make."
        )
    return ddp_replicas(model, peers)


def _alone(model: nn.Module) -> Replicas:
    """A launcher may start one process, whose DDP must also finish the round of a failed step."""
    if is_ddp(model):
        with suppress(TrainingStopped):  # with no other rank to wait for, it can still train
            return ddp_replicas(model, GroupPeers())
    return Replicas()
