"""A frozen, sharded model that the step calls, beside a student that is not sharded."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom import Guard, TrainingStopped
from tests.support import devices, sharded
from tests.support.faults import fail_allocation

pytestmark = sharded.needs_fsdp2

# From the fifth step on, one vote covers several of the teacher's gathers.
FAULTS = ['forward', None, 'backward', None, None, None, 'forward', 'nan', 'backward', None]


class Distillation:
    """The teacher gives the targets. Gradients also flow through it, as in a perceptual loss."""

    def __init__(self):
        torch.manual_seed(0)
        self.student = nn.Linear(8, 8).to(devices.device())
        if dist.get_world_size() > 1:
            self.student = DistributedDataParallel(self.student)
        self.optimizer = torch.optim.SGD(self.student.parameters(), 0.1, momentum=0.9)
        self.fault = None

    def add_teacher(self):
        setup = sharded.Setup()
        teacher = sharded.Net(setup).to(devices.device()).eval().requires_grad_(False)
        self.teacher = sharded.shard(teacher, setup)
        teacher.blocks[1].act.register_forward_hook(self._inside_the_teacher)
        torch.manual_seed(1 + dist.get_rank())

    def _inside_the_teacher(self, _, __, output):
        self._fail('forward')
        if output.requires_grad:
            output.register_hook(lambda _: self._fail('backward'))

    def _fail(self, place):
        if self.fault == place:
            self.fault = None
            fail_allocation()

    def compute_loss(self, inputs):
        with torch.no_grad():
            targets = self.teacher(inputs)
        return F.mse_loss(self.teacher(self.student(inputs)), targets)

    def weights(self):
        return torch.cat([one.detach().flatten() for one in self.student.parameters()])


def faults_in_the_teacher(folder):
    run, skipped = Distillation(), []
    guard = Guard(run.student, run.optimizer, log_dir=folder)
    run.add_teacher()  # it may come after the guard
    batches = torch.randn(len(FAULTS), 4, 8).to(devices.device())
    for index, (fault, inputs) in enumerate(zip(FAULTS, batches)):
        run.fault = fault if sharded.is_last_rank() else None
        guard.step(run.compute_loss, inputs * (math.nan if run.fault == 'nan' else 1))
        assert run.fault in (None, 'nan'), f'{fault} was not reached'
        skipped += [index] * guard.skipped

    stock = Distillation()
    stock.add_teacher()
    for fault, inputs in zip(FAULTS, batches):
        if fault != 'nan':
            stock.compute_loss(inputs).backward()
            stock.optimizer.step()
            stock.optimizer.zero_grad()
    assert skipped == [FAULTS.index('nan')] and torch.equal(run.weights(), stock.weights())


@pytest.mark.parametrize('size', [1, 2])
def test_it_is_reset_after_a_fault(on_ranks, size):
    on_ranks(size, faults_in_the_teacher)


def refusal_on_another_torch(folder):
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    run = Distillation()
    run.add_teacher()
    with mock.patch.object(FSDPState, '_reset_iter_state'):
        del FSDPState._reset_iter_state
        with pytest.raises(TrainingStopped, match=r'FSDPState\._reset_iter_state'):
            Guard(run.student, run.optimizer)


def test_one_that_cannot_be_reset_is_refused_by_name(on_ranks):
    on_ranks(2, refusal_on_another_torch)
