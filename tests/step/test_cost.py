"""What a healthy step costs, as counts. benchmarks/cost.py has the times."""

import copy

import pytest
import torch
import torch.nn.functional as F

from mmoom import Guard
from tests.support import amp, card, faults, syncs, zoo
from tests.support.plain import batches, make_model
from tests.support.runs import ALL_HOOKS


@pytest.mark.parametrize(
    ('model', 'optim'),
    [
        ('toy', {}),
        ('toy', dict(accumulative_counts=2, clip_grad=dict(max_norm=1))),
        ('toy', dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=256.0))),
        ('yolox', {}),
        ('rtmdet', {}),
    ],
)
def test_a_healthy_step_waits_for_the_device_twice_more(train, monkeypatch, model, optim):
    if 'loss_scale' in optim:
        amp.enable(monkeypatch)
    stock, guarded = syncs.EachIteration(), syncs.EachIteration()
    settings = dict(size=64, iters=24 if model == 'toy' else 5)
    train(model, [stock], optim=copy.deepcopy(optim), **settings)
    hooks = [dict(type='GuardHook', interval=3600), guarded]
    train(model, hooks, optim=copy.deepcopy(optim), **settings)
    # The first step, and that after the first update, also look at what the model changes.
    assert guarded.counts[3:] == [count + 2 for count in stock.counts[3:]]


@card.needs_cuda
@pytest.mark.parametrize('model', ['rtmdet'])
def test_rtmdets_own_optimizer_makes_few_foreach_calls(train, model):
    stock, guarded = (syncs.EachIteration(syncs.foreach_calls) for _ in range(2))
    expected = train(model, [stock], size=64, optim=zoo.rtmdets_optimizer())
    hooks = [dict(type='NaNSkipHook'), guarded]
    run = train(model, hooks, size=64, optim=zoo.rtmdets_optimizer())
    assert stock.counts[-1] > 1000 and guarded.counts[-1] <= 40
    card.assert_same_up_to_cudnn(run.weights, expected.weights)
    card.assert_same_up_to_cudnn(run.optimizer_state, expected.optimizer_state)


def test_a_healthy_step_of_guard_waits_for_the_device_twice():
    model, counts = make_model(), []
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), accumulate=2)
    for batch in batches(12, size=64):
        with syncs.counted(counts):
            guard.step(lambda images, labels: F.cross_entropy(model(images), labels), *batch)
    assert counts[3:] == [2] * 9


@pytest.mark.parametrize(('window', 'copies'), [(1, 0), (2, 1)])
def test_weights_are_never_copied_and_gradients_only_under_accumulation(train, window, copies):
    class LastPeak(faults.Cap):
        def around(self, runner, step, *args, **kwargs):
            self.meter.peak = 0
            return super().around(runner, step, *args, **kwargs)

    stock, guarded = LastPeak(), LastPeak()
    settings = dict(size=128, batch=4, optim=dict(accumulative_counts=window))
    run = train('retinanet', [stock], **settings)
    train('retinanet', [*ALL_HOOKS, guarded], **settings)
    gradients = sum(4 * p.numel() for p in run.model.parameters() if p.requires_grad)
    assert (guarded.meter.peak - stock.meter.peak) / gradients == pytest.approx(copies, abs=0.1)
