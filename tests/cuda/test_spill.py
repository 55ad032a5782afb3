"""A driver that keeps in host memory what doesn't fit on the card, as on Windows and WSL."""

import platform
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from mmoom import Guard
from tests.support import card, devices, small
from tests.support.card import side
from tests.support.runs import EXACT, Call, assert_same

pytestmark = pytest.mark.only_on('simulated', reason='it gives the driver another behaviour')
TOY = dict(batch=8, size=side(256), changes=dict(depth=6), iters=3)
DEFAULT = dict(type='AutoBatchHook')


@contextmanager
def spilling_beyond(size):
    """Allocations still succeed, while the driver reports a card of this size."""

    def free_and_total(device=None):
        return max(0, int(size) - torch.cuda.memory_reserved()), int(size)

    on_wsl = mock.patch.object(platform, 'release', lambda: '5.15.153.1-microsoft-standard-WSL2')
    with on_wsl, mock.patch.object(torch.cuda, 'mem_get_info', free_and_total):
        yield


@pytest.fixture
def stock(train):
    return card.with_peak(lambda: train('toy', **TOY).weights)


def actions(run):
    return {event['action'] for event in run.events('oom')} - {'summary'}


def test_an_exact_plan_comes_before_the_spill(train, stock):
    (expected, peak), reserved = stock, []
    note = Call(after_train_iter=lambda _: reserved.append(torch.cuda.memory_reserved()))
    with spilling_beyond(0.6 * peak):
        run = train('toy', [DEFAULT, note], **TOY)
    assert actions(run) == {'recompute'} and max(reserved) <= 0.6 * peak
    assert_same(run.weights, expected)


@pytest.mark.parametrize('hook', [DEFAULT, EXACT])
def test_the_spill_comes_before_a_split_a_skip_or_a_stop(train, stock, hook):
    (expected, peak), passes = stock, []

    def count_passes(runner):
        runner.model.register_forward_pre_hook(lambda *_: passes.append(runner.iter))

    with spilling_beyond(0.02 * peak):
        run = train('toy', [hook, Call(before_train=count_passes)], **TOY)
    assert len(run.events('oom', 'spill')) == 1 and not actions(run) & {'split', 'skip'}
    assert passes.count(TOY['iters'] - 1) == 1
    assert_same(run.weights, expected)


@pytest.mark.parametrize('hook', [DEFAULT, EXACT])
def test_if_the_exact_plans_fail_the_stock_step_spills(train, stock, hook, monkeypatch):
    def refuse(*_):
        raise RuntimeError('CUDA error: out of memory')

    expected, peak = stock
    monkeypatch.setattr('mmoom.oom.rescues.recompute.ExactRescues.applied', refuse)
    with spilling_beyond(0.6 * peak):
        run = train('toy', [hook], **TOY)
    assert run.events('oom', 'spill') and not actions(run) & {'split', 'skip'}
    assert_same(run.weights, expected)


def test_when_the_hosts_share_is_full_too_the_batch_is_split(train, stock):
    def fail_if_whole_from_the_second_step(runner):
        def fail(model, args, kwargs):
            if runner.iter and len(kwargs['inputs']) == TOY['batch']:
                raise torch.OutOfMemoryError('CUDA out of memory.')

        runner.model.register_forward_pre_hook(fail, with_kwargs=True)

    with spilling_beyond(0.6 * stock[1]):
        run = train('toy', [DEFAULT, Call(before_train=fail_if_whole_from_the_second_step)], **TOY)
    assert run.events('oom', 'recompute') and run.events('oom', 'split')


def test_a_cache_that_outgrew_the_card_is_emptied_and_costs_no_rescue(train, stock):
    expected, peak = stock
    fill = Call(
        before_train_iter=lambda _: torch.empty(3 * peak, dtype=torch.uint8, device='cuda').shape
    )
    with spilling_beyond(2 * peak):
        run = train('toy', [DEFAULT, fill], **TOY)
    assert not actions(run) and torch.cuda.memory_reserved() <= 2 * peak
    assert_same(run.weights, expected)


def test_a_step_that_cannot_be_rolled_back_whole_spills():
    model, scales = torch.nn.Linear(4, 4).to(devices.device()), []
    model.schedule = (float(number) for number in range(10))

    def compute_loss(inputs):
        scales.append(next(model.schedule))
        return model(inputs).sum() * scales[-1]

    with spilling_beyond(1):
        guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(3):
            guard.step(compute_loss, torch.ones(2, 4, device=devices.device()))
    assert scales == [0, 1, 2]


class Slope(torch.nn.Module):
    def forward(self, rows):
        return rows + torch.func.grad(lambda values: values.sin().sum())(rows)


@pytest.mark.parametrize('spills', [True, False], ids=['it spills', 'it is split'])
def test_a_model_that_refuses_the_exact_rescues_still_trains(spills, tmp_path, monkeypatch):
    def train():
        card.clear()
        model = small.network(Slope).to(devices.device())
        guard = small.guard_for(model, log_dir=tmp_path)
        for _ in range(2):
            rows = torch.randn(256, 16, device=devices.device())
            guard.step(lambda rows: model(rows).square().mean(), rows)
        return card.on_host(model.state_dict())

    monkeypatch.setattr('tests.support.simulated_cuda.memory.unit', 2**12)
    expected, peak = card.with_peak(train)
    card.clear()
    held = torch.cuda.memory_reserved()
    with spilling_beyond(0.3 * peak) if spills else card.of_size((held + peak) / 2):
        assert_same(train(), expected, atol=0 if spills else 1e-6)
    found = {event['action'] for event in small.events_in(tmp_path, 'oom')}
    assert found & {'spill', 'split', 'skip'} == {'spill' if spills else 'split'}
