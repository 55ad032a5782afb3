"""The processes of a Runner."""

from __future__ import annotations

from mmengine.runner import Runner

from mmoom.errors import TrainingStopped
from mmoom.ranks.peers import Peers
from mmoom.ranks.replicas import Replicas


def peers_of(runner: Runner) -> Peers:
    if runner.world_size > 1:
        raise TrainingStopped('mmoom cannot guard several processes yet. Remove its hooks.')
    return Peers()


def replicas_of(runner: Runner) -> Replicas:
    peers_of(runner)
    return Replicas()
