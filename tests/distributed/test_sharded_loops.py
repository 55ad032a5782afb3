"""What a loop does with a sharded model between its steps."""

import json
from dataclasses import replace

import pytest
import torch

from tests.support import sharded

pytestmark = sharded.needs_fsdp2


def evaluates_before_faults(folder, window):
    """The reference doesn't evaluate, so no gathered weights can outlast one of its updates."""
    setup, faults = sharded.Setup(), [None, 'nan', 'block backward', 'start', None, 'nan']
    loop = sharded.Loop(replace(setup, validates=True), folder, window=window)
    for index, fault in enumerate(faults):
        loop.step(index, fault)
    stock = sharded.Loop(setup, window=window)
    for index, fault in enumerate(faults):
        if fault != 'nan':
            (stock.compute_loss(*stock.batch(index)) / window).backward()
        if (index + 1) % window == 0:
            torch.nn.utils.clip_grad_norm_(stock.model.parameters(), 0.5)
            stock.optimizer.step()
            stock.optimizer.zero_grad()
    assert loop.skipped == [1, 5] and torch.equal(loop.state(), stock.state())


@pytest.mark.parametrize('window', [pytest.param(1, marks=pytest.mark.slow), 2])
def test_an_evaluation_before_a_fault_changes_nothing(on_ranks, window):
    on_ranks(2, evaluates_before_faults, window=window)


def resumes_from_a_distributed_checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    setup = sharded.Setup(options=dict(divergence=True))
    loop = sharded.Loop(setup, folder)
    for index, fault in enumerate([None, 'nan', 'block backward']):
        loop.step(index, fault)
    dcp.save(dict(guard=json.dumps(loop.guard.state_dict())), checkpoint_id=folder / 'saved')

    resumed, state = sharded.Loop(setup, folder), dict(guard='')
    dcp.load(state, checkpoint_id=folder / 'saved')
    resumed.guard.load_state_dict(json.loads(state['guard']))
    before, after = loop.guard.state_dict(), resumed.guard.state_dict()
    assert all(before[key] == after[key] for key in ('iteration', 'skips'))
    assert before['plans']['exact'] == after['plans']['exact']
    resumed.step(3)


@pytest.mark.slow
def test_the_guards_state_can_be_stored_as_a_string(on_ranks):
    on_ranks(2, resumes_from_a_distributed_checkpoint)
