"""A retry or a skip leaves no trace, or the log names it. test_random_models.py has more models."""

import itertools
import math
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn

from mmoom import Guard, TrainingStopped
from tests.support import faults
from tests.support.random_models import Momentum, Observer
from tests.support.runs import ALL_HOOKS, assert_same
from tests.support.small import Backward, events_in, guard_for, network

pytestmark = pytest.mark.usefixtures('tensors_on_device')
ROWS = np.random.RandomState(0).rand(4096, 16).astype('float32')


@dataclass
class Fields:
    rows: torch.Tensor


def halve_field(batch):
    batch.rows = batch.rows / 2
    return batch.rows


@pytest.mark.parametrize('at', [0, 2])
@pytest.mark.parametrize(
    ('make', 'change'),
    [
        (lambda: ROWS[:8].copy(), lambda x: torch.from_numpy(x).div_(2)),
        (ROWS.copy, lambda x: torch.from_numpy(x).div_(2)),
        (lambda: torch.tensor(ROWS), lambda x: x.data.div_(2)),
        (lambda: torch.from_numpy(ROWS[:8].copy()[None]), lambda x: x.div_(2)),
        (lambda: torch.tensor(ROWS[:8]), lambda x: x.unsqueeze_(0).repeat(2, 1, 1)[0].cumsum(0)),
        (lambda: torch.tensor(ROWS[:1]).expand(8, 16), lambda x: x[0].div_(2)),
        (lambda: Fields(torch.tensor(ROWS[:8])), halve_field),
    ],
    ids=['array', 'large_array', 'data', 'stride_0', 'reshaped', 'expanded', 'dataclass'],
)
def test_a_batch_that_forward_changes_is_put_back(make, change, at):
    def weights(times):
        model = network()
        guard, fault = guard_for(model), Backward(model[0].weight)
        for step in range(3):
            fault.times = times * (step == at)
            guard.step(lambda x: model(change(x).to(model[0].bias)).square().mean(), make())
        return model.state_dict()

    assert_same(weights(1), weights(0))


def test_images_that_only_a_later_step_changes_are_named(tmp_path):
    model = network()
    guard = guard_for(model, log_dir=tmp_path)
    for _ in range(2):
        guard.step(lambda x: model(x).square().mean(), torch.tensor(ROWS))
    Backward(model[0].weight, 1)
    guard.step(lambda x: model(x.data.div_(2)).square().mean(), torch.tensor(ROWS))
    assert [event['exact'] for event in events_in(tmp_path, 'oom')] == [False]
    assert events_in(tmp_path, 'rollback')[0]['names'] == ['the batch']


@pytest.mark.parametrize('at', [0, 2])
def test_state_outside_the_model_and_its_optimizer_is_put_back(at):
    def state(times):
        model, criterion = network(), nn.Sequential(Observer(), nn.Linear(3, 3))
        temperature, noise = torch.ones((), requires_grad=True), np.random.default_rng(0)
        guard, fault = guard_for(model), Backward(model[0].weight)
        rows = torch.tensor(ROWS[:8], requires_grad=True)

        def compute_loss(x):
            return criterion(model(x)).square().mean() * temperature * noise.random()

        for step in range(3):
            fault.times = times * (step == at)
            guard.step(compute_loss, rows)
        gradients = dict(weight=criterion[1].weight.grad, scalar=temperature.grad, rows=rows.grad)
        return {**model.state_dict(), 'largest': criterion[0].largest, **gradients}

    assert_same(state(1), state(0))


def test_gradients_that_the_loop_added_itself_survive_a_retry():
    def weights(times):
        model = network()
        guard = guard_for(model)
        for _ in range(2):
            model[-1].weight.square().sum().backward()
            Backward(model[0].weight, times)
            guard.step(lambda x: model(x).square().mean(), torch.tensor(ROWS[:8]))
        return model.state_dict()

    assert_same(weights(1), weights(0))


def test_a_graph_from_outside_the_step_survives_a_failed_forward():
    def gradient(times):
        model, encoder, left = network(), nn.Linear(16, 16), [times]

        def compute_loss(features):
            outputs = model(features)
            if left.pop() if left else 0:
                faults.fail_allocation()
            return outputs.square().mean()

        guard_for(model).step(compute_loss, encoder(torch.tensor(ROWS[:8])).tanh())
        return dict(gradient=encoder.weight.grad)

    assert_same(gradient(1), gradient(0))


@pytest.mark.parametrize('how', ['in place', 'data', 'rebound'])
def test_a_change_that_starts_late_is_named_once_and_then_put_back(tmp_path, how):
    model = nn.Sequential(nn.Linear(8, 8), Momentum(how, start=2))
    guard, fault = guard_for(model, log_dir=tmp_path), Backward(model[0].weight)
    for step in range(5):
        fault.times = step >= 3
        guard.step(lambda x: model(x).square().mean(), torch.randn(4, 8))
    first, second = events_in(tmp_path, 'oom')
    [trace] = events_in(tmp_path, 'rollback')
    assert (first['exact'], second['exact'], trace['iter']) == (False, True, 4)
    assert '`1.key.weight`' in trace['message'] and 'unchanged' not in first['message']


def test_exact_only_stops_at_a_trace_before_the_update():
    model = nn.Sequential(nn.Linear(8, 8), Momentum('data', start=2))
    guard = guard_for(model, exact_only=True)
    for _ in range(2):
        guard.step(lambda x: model(x).square().mean(), torch.randn(4, 8))
    before = model[0].weight.detach().clone()
    Backward(model[0].weight, 1)
    with pytest.raises(TrainingStopped, match=r'may have changed 1\.key\.weight'):
        guard.step(lambda x: model(x).square().mean(), torch.randn(4, 8))
    assert torch.equal(model[0].weight, before)


def test_an_iterator_that_the_step_reads_is_named(tmp_path):
    model, scales = network(), itertools.count(1)
    Backward(model[0].weight, 1)
    guard_for(model, log_dir=tmp_path).step(
        lambda x: model(x).sum() / next(scales), torch.ones(2, 16)
    )
    assert events_in(tmp_path, 'rollback')[0]['names'] == ['scales']


def test_a_lazy_module_draws_its_weights_again():
    def weights(times):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(16, 16), nn.LazyLinear(8), nn.Dropout(), nn.LazyBatchNorm1d()
        )
        Backward(model[0].weight, times)
        guard_for(model).step(lambda x: model(x).cos().mean(), torch.tensor(ROWS[:8]))
        return model.state_dict()

    assert_same(weights(1), weights(0))


class AddsAHook(nn.Linear):
    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.is_ready = True
            self.weight.register_hook(lambda gradient: gradient / 2)
        return super().forward(x)


def test_a_set_up_that_adds_hooks_is_not_run_twice():
    def weights(times):
        model = network(lambda: AddsAHook(16, 16))
        Backward(model[0].weight, times)
        guard_for(model).step(lambda x: model(x).square().mean(), torch.tensor(ROWS[:8]))
        return model.state_dict()

    assert_same(weights(1), weights(0))


@pytest.mark.parametrize('error', [KeyboardInterrupt, KeyError])
@pytest.mark.parametrize('accumulate', [1, 2])
def test_a_step_that_raised_is_undone_and_not_counted(error, accumulate):
    def raise_it(_):
        raise error

    def weights(times):
        model = network(lambda: nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()))
        guard, fault = (
            guard_for(model, accumulate=accumulate),
            Backward(model[0].weight, 0, raise_it),
        )
        for step, batch in enumerate(torch.tensor(ROWS[:32]).split(8)):
            if step == 1 and times:
                fault.times = 1
                with pytest.raises(error):
                    guard.step(lambda x: model(x).square().mean(), batch)
            guard.step(lambda x: model(x).square().mean(), batch)
        return model.state_dict()

    assert_same(weights(1), weights(0))


@MODELS.register_module(force=True)
class WithClosure(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh())

    def forward(self, inputs):
        return (self.net(inputs) - 0.3).square().mean()

    def train_step(self, data, optim_wrapper):
        inputs = torch.stack(data['inputs']).to(self.net[0].weight)

        def closure():
            optim_wrapper.zero_grad()
            loss = self(inputs)
            optim_wrapper.backward(loss)
            return loss

        optim_wrapper.step(closure=closure)
        return {}


def test_an_optimizer_with_a_closure_is_rolled_back_with_its_weights_and_history(train):
    def run(hooks, **more):
        optim = dict(optimizer=dict(type='LBFGS', lr=0.1, max_iter=3))
        return train(dict(type='WithClosure'), hooks, optim=optim, **more)

    calls = itertools.count()
    late = faults.Inject(
        'net.2', {2}, lambda _: faults.fail_allocation() if next(calls) == 1 else None
    )
    guarded = run([*ALL_HOOKS, late], dataset=dict(faults={2: 'nan'}))
    assert_same(guarded.weights, run([faults.Omit({1})]).weights)
    assert len(guarded.events('non_finite', 'skip')) == 1
    assert [event['exact'] for event in guarded.events('oom') if 'exact' in event] == [True]


def test_guard_refuses_an_optimizer_that_needs_a_closure():
    model = network()
    with pytest.raises(TypeError, match='LBFGS, whose step needs a closure'):
        Guard(model, torch.optim.LBFGS(model.parameters()))


def test_a_generator_of_the_models_own_does_not_repeat_a_nan_for_ever():
    model = network()
    model.generator = np.random.default_rng(3)  # its first draw is 0.09, and its second 0.24
    guard = guard_for(model)
    for _ in range(4):
        guard.step(
            lambda x: model(x).sum() * (math.nan if model.generator.random() < 0.1 else 1),
            torch.ones(2, 16),
        )
    assert guard.state_dict()['skips']['total'] == 2


def hidden_state():
    state = None

    def apply(x):
        nonlocal state
        state = x.detach().mean() + (0 if state is None else state / 2)
        return x + state

    return apply


class Centre:
    def __init__(self):
        self.bank, self.totals = torch.zeros(2**16), dict(seen=np.zeros(1))

    def apply(self, x):
        self.bank[:3] += x.detach().mean(0)
        self.totals['seen'] += 1
        return x + self.bank[:3] / float(self.totals['seen'][0])


def hidden_teacher():
    holder = nn.Identity()
    holder.teachers = [Observer()]
    return lambda x: holder.teachers[0](x)


@pytest.mark.parametrize('at', [0, 3])
@pytest.mark.parametrize('make', [hidden_state, lambda: Centre().apply, hidden_teacher])
def test_tensors_that_the_loop_keeps_are_put_back(make, at):
    def weights(times):
        model, apply = network(), make()
        guard, fault = guard_for(model), Backward(model[0].weight)
        for step in range(5):
            fault.times = times * (step == at)
            guard.step(lambda x: apply(model(x)).square().mean(), torch.tensor(ROWS[:8]))
        return model.state_dict()

    assert_same(weights(1), weights(0))


def test_a_teacher_that_starts_equal_to_its_student_is_put_back():
    def weights(times):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), Momentum('data'))
        model[1].key.load_state_dict(model[1].query.state_dict())
        guard, fault = guard_for(model, accumulate=2), Backward(model[0].weight)
        for step in range(6):
            fault.times = times * (step == 4)
            guard.step(lambda x: model(x).square().mean(), torch.randn(4, 8))
        return model.state_dict()

    assert_same(weights(1), weights(0))


def test_a_skip_leaves_no_nan_in_a_graph_from_outside_the_step():
    model, encoder = network(), nn.Linear(16, 16)
    Backward(model[0].weight, 9, lambda gradient: gradient * math.nan)
    guard_for(model).step(lambda x: model(x).sum(), encoder(torch.ones(2, 16)))
    assert encoder.weight.grad is None


class ReadOnly(dict):
    def __setitem__(self, *_):
        raise TypeError('read-only')

    clear = update = __setitem__


class Answers:
    def __call__(self):
        pass

    def __getattr__(self, name):
        raise KeyError(name)


def test_objects_that_refuse_to_be_read_or_written_are_left_alone():
    def weights(times):
        model, loop = network(), {}
        loop['self'] = loop
        model.odd = [ReadOnly(a=1), Answers(), loop, weakref.proxy(model), np.array([None])]
        Backward(model[0].weight, times)
        guard = guard_for(model, exact_only=True)
        guard.step(lambda batch: model(batch['x']).sum(), ReadOnly(x=torch.ones(2, 16)))
        return model.state_dict()

    assert_same(weights(1), weights(0))
