"""A block's second run is on backward's thread, where cuDNN may choose another algorithm."""

import threading

import pytest
import torch
from torch import nn

from mmoom import TrainingStopped
from tests.support import card
from tests.support.runs import EXACT, Call, assert_same, stock_and_capped

pytestmark = card.needs_cuda


def in_second_runs(change):
    """Applies `change` to the output of each convolution that is run again."""

    def on_output(module, args, output):
        return None if threading.current_thread() is threading.main_thread() else change(output)

    def install(runner):
        for module in runner.model.modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_hook(on_output)

    return Call(before_train=install)


def changed_in_place(function):
    """The graph must save the same tensors both times, as it does with another algorithm."""

    def change(output):
        output.data.copy_(function(output.data))

    return change


@pytest.mark.parametrize(
    'rounded', [lambda x: x * (1 + 6e-5), lambda x: x.half()], ids=['biased', 'ten_bits']
)
def test_other_rounding_keeps_the_exact_rescue(train, rounded):
    hooks = [EXACT, in_second_runs(changed_in_place(rounded))]
    stock, capped = stock_and_capped(train, 'toy', 0.6, hooks, batch=4, size=32)
    assert capped.events('oom', 'recompute')
    assert_same(capped.weights, stock.weights, atol=1e-5)


@pytest.mark.parametrize(
    'other',
    [lambda x: x * 1.01, lambda x: x.roll(1, 0), lambda x: x.roll(1, -1)],
    ids=['scaled', 'samples_swapped', 'shifted'],
)
def test_a_block_that_computes_something_else_is_still_caught(train, without_offloading, other):
    hooks = [EXACT, in_second_runs(changed_in_place(other))]
    settings = dict(batch=4, size=32)
    assert stock_and_capped(train, 'toy', 0.6, **settings)[1].events('oom', 'recompute')
    with pytest.raises(TrainingStopped, match='no exact plan fits'):
        stock_and_capped(train, 'toy', 0.6, hooks, **settings)


@pytest.mark.only_on('cuda', reason='it needs the real cuDNN')
def test_tf32_in_the_second_run_alone_keeps_the_exact_rescue(train, monkeypatch):
    def choose(*_):
        torch.backends.cudnn.allow_tf32 = threading.current_thread() is not threading.main_thread()

    def install(runner):
        for module in runner.model.modules():
            module.register_forward_pre_hook(choose)

    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)
    settings = dict(batch=4, size=256, iters=1)
    stock, capped = stock_and_capped(
        train, 'rtmdet_tiny', 0.6, [EXACT, Call(before_train=install)], **settings
    )
    assert capped.events('oom', 'recompute')
    assert_same(capped.weights, stock.weights, atol=1e-3)
    assert any(not torch.equal(capped.weights[name], old) for name, old in stock.weights.items())
