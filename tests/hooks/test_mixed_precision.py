import math

import pytest
import torch

from mmoom import TrainingStopped
from tests.support import amp, faults
from tests.support.runs import ALL_HOOKS, assert_same


@pytest.fixture(autouse=True)
def with_amp(monkeypatch):
    amp.enable(monkeypatch)


def optim(scale=dict(init_scale=256.0), **more):  # noqa: B006 (never changed)
    return dict(type='AmpOptimWrapper', loss_scale=scale, clip_grad=dict(max_norm=1), **more)


def scale_of(run):
    return run.runner.optim_wrapper.loss_scaler.get_scale()


@pytest.mark.parametrize('window', [1, 3])
def test_overflows_are_left_to_the_scaler(train, window):
    def settings():
        return dict(
            iters=12 * window, optim=optim(dict(init_scale=2.0**24), accumulative_counts=window)
        )

    stock, guarded = train('toy', **settings()), train('toy', ALL_HOOKS, **settings())
    assert scale_of(guarded) == scale_of(stock) < 2**24
    assert_same(guarded.weights, stock.weights)
    assert_same(guarded.optimizer_state, stock.optimizer_state)
    assert guarded.events('non_finite', 'overflow') and not guarded.events('non_finite', 'skip')
    assert math.isfinite(guarded.runner.message_hub.get_scalar('train/grad_norm').mean())


@pytest.mark.parametrize('bad', [{0, 1}, {1}, {2}])
@pytest.mark.parametrize('backward', [False, True])
def test_a_true_nan_costs_only_its_own_batch_and_leaves_the_scale(train, bad, backward):
    def run(*hooks):
        return train(
            'toy', hooks, iters=6, optim=optim(accumulative_counts=2), changes=dict(dropout=0.0)
        )

    guarded = run(*ALL_HOOKS, faults.Inject('head', bad, faults.to_nan, backward=backward))
    assert_same(guarded.weights, run(faults.Omit(bad)).weights)
    assert scale_of(guarded) == 256


@pytest.mark.parametrize('dtype', ['float16', 'bfloat16'])
def test_a_forward_that_fails_only_in_half_precision_trains_in_fp32(train, dtype):
    def fragile(output):  # 1 + 1e-4 rounds to 1 in both half formats
        return output * ((output.new_ones(()) + 1e-4 - 1).log() * 0 + 1)

    hooks = [*ALL_HOOKS, faults.Inject('backbone.1.0', {0}, fragile)]
    run = train('toy', hooks, iters=1, optim=optim(dtype=dtype))
    (event,) = run.events('non_finite')
    assert (event['action'], event['module']) == ('retry_fp32', 'backbone.1.0')
    assert_same(run.weights, train('toy', iters=1, optim=dict(clip_grad=dict(max_norm=1))).weights)


def test_a_static_scale_that_always_overflows_stops_the_run(train):
    with pytest.raises(TrainingStopped, match=r'GradScaler dropped 20 batches in a row.*dynamic'):
        train('toy', ALL_HOOKS, iters=100, optim=optim(2.0**30, accumulative_counts=4))


def test_recomputing_under_autocast_gives_the_same_weights(train):
    settings = dict(iters=3, batch=4, size=32)
    free = faults.Cap()
    stock = train('toy', [free], optim=optim(), **settings)
    capped = train(
        'toy', [*ALL_HOOKS, faults.Cap(free.meter.peak * 0.6)], optim=optim(), **settings
    )
    assert capped.events('oom', 'recompute') and not capped.events('oom', 'split')
    assert_same(capped.weights, stock.weights)
    assert not torch.is_autocast_cpu_enabled() and not torch.is_autocast_enabled()


def test_a_scaler_may_take_many_long_windows_to_find_its_scale(train):
    settings = optim(dict(init_scale=2.0**24), accumulative_counts=8)
    run = train('toy', ALL_HOOKS[:1], iters=64, size=8, optim=settings)
    assert len(run.events('non_finite', 'overflow')) >= 4 and run.runner.iter == 64


def test_a_huge_scale_in_bfloat16_is_no_fault(train):
    def run(hooks):
        return train(
            'toy', hooks, iters=24, size=8, optim=optim(dict(init_scale=2.0**80), dtype='bfloat16')
        )

    guarded = run(ALL_HOOKS)
    assert not guarded.events('non_finite')
    assert_same(guarded.weights, run([]).weights)


def test_huge_finite_gradients_are_skipped_since_the_scaler_would_apply_them(train):
    def run(*hooks):
        return train('toy', hooks, optim=optim(dtype='bfloat16'))

    huge = faults.Inject('head', {1}, lambda gradient: gradient * 1e22, backward=True)
    guarded = run(*ALL_HOOKS, huge)
    assert len(guarded.events('non_finite', 'skip')) == 1
    assert_same(guarded.weights, run(faults.Omit({1})).weights)
