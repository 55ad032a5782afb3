"""Ranks that talk to each other in unusual ways. Each function runs on all ranks at once."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom import TrainingStopped
from tests.support import devices, faults, syncs
from tests.support.distributed import SumOverRanks
from tests.support.runs import assert_same
from tests.support.small import guard_for, network


def _set_up(**options):
    model = DistributedDataParallel(
        network().to(devices.device()), broadcast_buffers=False, **options
    )
    return (
        model,
        guard_for(model),
        torch.full((4, 16), dist.get_rank() + 1.0, device=devices.device()),
    )


def under_join(folder):
    model, guard, rows = _set_up()
    with pytest.raises(TrainingStopped) as raised, model.join():
        for _ in range(2 + dist.get_rank()):
            guard.step(lambda x: model(x).sum(), rows)
    return str(raised.value)


def one_collective_fewer(folder, where, at):
    """Rank 1 leaves out one of six small collectives, in forward or in backward."""
    model, guard, rows = _set_up()

    def compute_loss(x, step):
        outputs, is_odd = model(x), (dist.get_rank(), step) == (1, at)
        terms = [
            SumOverRanks.apply(outputs.mean()) for _ in range(6 - (is_odd and where == 'forward'))
        ]
        return sum(terms[: 6 - is_odd])

    with pytest.raises(TrainingStopped) as raised:
        for step in range(at + 1):
            guard.step(compute_loss, rows, step)
    return str(raised.value)


def unguardable(folder, kind):
    model, guard, rows = _set_up()
    second = DistributedDataParallel(nn.Linear(3, 3).to(devices.device()))

    def compute_loss(x):
        if kind == 'second_model':
            return second(model(x)).sum()
        (dist.recv if dist.get_rank() else dist.send)(x.clone(), 1 - dist.get_rank())
        return model(x).sum()

    with pytest.raises(TrainingStopped) as raised:
        guard.step(compute_loss, rows)
    return str(raised.value)


def fails_before_a_functional_collective(folder):
    from torch.distributed import _functional_collectives as functional

    def weights(failures):
        model, guard, rows = _set_up()

        def compute_loss(x):
            outputs = model(x)
            if failures and failures.pop():
                faults.fail_allocation()
            return outputs.mean() * functional.all_reduce(x.mean(), 'sum', dist.group.WORLD).item()

        for _ in range(3):
            guard.step(compute_loss, rows)
        return model.state_dict()

    assert_same(weights([dist.get_rank(), 0]), weights([]))


def bug_beside_a_nan(folder):
    model, guard, rows = _set_up()

    def compute_loss(x):
        outputs, targets = model(x), torch.full((4, 3 + dist.get_rank()), math.nan).to(x)
        return (outputs - targets.nan_to_num()).square().mean()

    with pytest.raises(RuntimeError) as raised:
        guard.step(compute_loss, rows)
    return type(raised.value).__name__, str(raised.value)


def syncs_after_a_search_for_a_nan(folder):
    model, guard, rows = _set_up()
    counts = []
    for factor in (1, 1, 1, 1, math.nan, 1):
        with syncs.counted(counts):
            guard.step(lambda x: model(x).square().mean(), rows * factor)
    return counts[3], counts[5]


def fails_in_a_second_round(folder, static_graph):
    """The step runs forward and backward itself, before the pass that Guard sees."""

    def weights(failures):
        model, guard, rows = _set_up(static_graph=static_graph)

        def compute_loss(x):
            model(x).mean().backward()
            outputs = model(x)
            if failures and failures.pop():
                faults.fail_allocation()
            return outputs.square().mean()

        for _ in range(3):
            guard.step(compute_loss, rows)
        return model.state_dict()

    assert_same(weights([dist.get_rank()]), weights([]), atol=1e-6)
