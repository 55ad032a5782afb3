"""Choose how the ranks keep together, by the way in which the model is spread over them."""

from __future__ import annotations

from torch import nn

from mmoom.distributed.ddp import ddp_replicas
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import Peers, Replicas


def replicas_for(model: nn.Module, peers: Peers) -> Replicas:
    if not isinstance(peers, GroupPeers):
        return Replicas()
    return ddp_replicas(model, peers)
