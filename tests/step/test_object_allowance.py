"""A step's own objects don't bring Python's next garbage collection forward."""

import gc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook

from mmoom import Guard
from tests.support.plain import batches, make_model
from tests.support.runs import ALL_HOOKS


@pytest.fixture(autouse=True)
def _own_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(700, 11, 12)
    yield
    gc.set_threshold(*before)


class RoomInForward(Hook):
    """Counts the objects that forward can make before Python collects."""

    priority = 'HIGHEST'

    def before_train(self, runner):
        self.counts = []
        runner.model.register_forward_pre_hook(self._fill)

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        gc.collect(0)

    def _fill(self, *_):
        held, before = [], -1
        while (count := gc.get_count()[0]) > before:  # a collection resets the count
            held.append(SimpleNamespace())
            before = count
        self.counts.append(len(held))


def guarded(step):
    model = make_model()
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def loss(images, labels):
        step()
        return F.cross_entropy(model(images), labels)

    guard.step(loss, *next(iter(batches(1))))


def test_forward_can_make_as_many_objects_as_in_a_stock_step(train):
    stock, with_hooks = RoomInForward(), RoomInForward()
    train('toy', [stock], iters=8)
    train('toy', [*ALL_HOOKS, with_hooks], iters=8)
    assert with_hooks.counts[-1] >= stock.counts[-1] > 100
    assert gc.get_threshold() == (700, 11, 12)


def test_the_threshold_is_put_back_after_an_error():
    with pytest.raises(ZeroDivisionError):
        guarded(lambda: 1 / 0)
    assert gc.get_threshold() == (700, 11, 12)


def test_a_threshold_that_the_step_sets_stays():
    guarded(lambda: gc.set_threshold(5000))
    assert gc.get_threshold() == (5000, 11, 12)


def test_collection_that_is_turned_off_stays_off():
    gc.set_threshold(0)
    seen = []
    guarded(lambda: seen.append(gc.get_threshold()[0]))
    assert set(seen) == {0} and gc.get_threshold()[0] == 0
