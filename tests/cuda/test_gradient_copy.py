"""Within an accumulation window, mmoom keeps a copy of the gradients for a rollback."""

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn

from mmoom import Guard
from tests.support import card, faults, syncs
from tests.support.card import side
from tests.support.runs import ALL_HOOKS, Call, assert_same

pytestmark = [card.needs_cuda, pytest.mark.usefixtures('slow_copies')]

WIDTH = side(2048)


def large_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(21)))


@MODELS.register_module(force=True)
class LargeLayers(BaseModel):
    """`rows` sets how much of the memory is activations."""

    def __init__(self, rows):
        super().__init__(dict(type='ImgDataPreprocessor'))
        self.layers, self.rows = large_layers(), rows

    def forward(self, inputs, data_samples, mode):
        rows = inputs.mean() / 128 + torch.ones(self.rows, WIDTH, device=inputs.device)
        return dict(loss=self.layers(rows).square().mean())


def test_guard_trains_where_the_copy_has_no_room_on_the_card():
    def weights(guarded):
        model = large_layers().cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        guard = Guard(model, optimizer, accumulate=2, exact_only=True) if guarded else None
        for index in range(6):
            rows = torch.full((4, WIDTH), index + 1.0, device='cuda')
            if guard:
                guard.step(lambda rows: model(rows).square().mean(), rows)
                continue
            (model(rows).square().mean() / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    expected, peak = card.with_peak(lambda: weights(guarded=False))
    with card.of_size(1.2 * peak):
        assert_same(weights(guarded=True), expected)


@pytest.mark.parametrize('hooks', [ALL_HOOKS, ALL_HOOKS[:1]], ids=['all', 'nan_skip_alone'])
@pytest.mark.parametrize(
    'rows',
    [4, pytest.param(2 * WIDTH, marks=pytest.mark.slow)],
    ids=['no_room_for_it', 'no_room_beside_it'],
)
def test_the_copy_never_costs_a_run_that_fits_and_still_undoes_a_skip(train, hooks, rows):
    def run(*hooks):
        optim = dict(accumulative_counts=3, optimizer=dict(type='SGD', lr=0.1))
        return train(dict(type='LargeLayers', rows=rows), hooks, iters=6, optim=optim)

    expected, peak = card.with_peak(lambda: run(faults.Omit({4})).weights)
    failures = card.failed_allocations()
    with card.of_size(1.1 * peak):
        guarded = run(*hooks, faults.Inject('layers.3', {4}, faults.to_nan, backward=True))
    # Once for the copy, and perhaps once as AutoBatchHook tests the optimizer's room.
    assert 1 <= card.failed_allocations() - failures <= len(hooks[:2])
    assert {event['action'] for event in guarded.events('oom')} <= {'collect'}
    assert_same(guarded.weights, expected)


@pytest.mark.only_on('simulated', reason='it tells the simulated driver when to allocate')
def test_the_test_of_the_optimizers_room_leaves_room_for_its_kernels(monkeypatch):
    from tests.support.simulated_cuda import memory

    def load_kernels():
        memory.driver_allocate(card.mib(100))
        step()

    model = large_layers().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    step, optimizer.step = optimizer.step, load_kernels
    with card.of_size(2.6 * torch.cuda.memory_reserved()):
        Guard(model, optimizer).step(lambda rows: model(rows).sum(), torch.ones(1, WIDTH).cuda())
        assert memory.outside


@pytest.mark.parametrize('failing', [4, 5])
def test_after_a_passing_failure_steps_cost_what_they_did(train, failing):
    def note_copies(runner):
        allocated.append(torch.cuda.memory_allocated())

    counter, allocated = syncs.EachIteration(), []
    failure = faults.Inject('head', {failing}, faults.fail_allocation, times=1)
    watch = Call(
        before_train=lambda r: r.model.register_forward_pre_hook(lambda *_: note_copies(r))
    )
    crowds = dict(crowds=dict.fromkeys(range(40), 1))
    settings = dict(iters=20, optim=dict(accumulative_counts=4), dataset=crowds)
    train('toy', [*ALL_HOOKS, failure, watch, counter], **settings)
    assert failure.fired == 1
    # Not the first step, which also copies the batch.
    assert counter.counts[-3:] == counter.counts[1:4]
    assert allocated[-1] - allocated[-4] == pytest.approx(allocated[3] - allocated[0], rel=0.4)
