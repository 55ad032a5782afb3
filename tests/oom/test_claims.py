"""What the log claims of a rescue is checked, or it isn't claimed."""

import logging

import pytest
import torch
from torch import nn

from mmoom import Guard, TrainingStopped
from tests.support import card, faults
from tests.support.random_models import Custom, Queue
from tests.support.runs import assert_same
from tests.support.small import Backward, events_in, guard_for, network

pytestmark = pytest.mark.usefixtures('tensors_on_device')


def under_each_plan(extra, folder):
    """The state after a clean step, then that after each exact plan, with the plan."""

    def step(times):
        model = network(extra)
        Backward(model[0].weight, times)
        guard = guard_for(model, exact_only=True, log_dir=folder / str(times))
        guard.step(lambda x: model(x).square().sum(), torch.randn(8, 9, 16))
        return model.state_dict()

    yield step(0)
    for times in range(1, 30):
        try:
            yield step(times), events_in(folder / str(times), 'oom')[-1]['plan']['recompute']
        except TrainingStopped:
            return


@pytest.mark.parametrize('extra', [nn.Identity, Custom])
def test_a_block_is_chunked_only_if_its_backward_ignores_the_batch_size(tmp_path, extra):
    expected, *rescued = under_each_plan(extra, tmp_path)
    for weights, _ in rescued:
        assert_same(weights, expected, atol=1e-4)
    is_chunked = any(chunks > 1 for _, plan in rescued for chunks in plan.values())
    assert is_chunked == (extra is nn.Identity)


class Counts(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.register_buffer('calls', torch.zeros(size))

    def forward(self, x):
        self.calls.data += 1
        return x


class Logs(Queue):
    def forward(self, x):
        self.means.append(x.detach().mean())
        return x

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f'{prefix}means'] = torch.stack(list(self.means))


@pytest.mark.parametrize(
    'extra',
    [
        lambda: Counts().eval(),
        lambda: Counts(2**16).eval(),
        lambda: torch.jit.script(nn.BatchNorm1d(9)),
        Logs,
    ],
    ids=['eval', 'large', 'scripted', 'queue'],
)
def test_a_recomputed_block_changes_its_state_once(tmp_path, extra):
    with torch.jit.optimized_execution(False):
        expected, *rescued = under_each_plan(extra, tmp_path)
    assert rescued
    for weights, _ in rescued:
        assert_same(weights, expected, atol=1e-4)


def summed_with_a_constant(model, x):
    return model(x).square().sum() + 1000


def summed_forces(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0].square().sum()


def mean_and_sum(model, x):
    return model(x).square().sum() / 4 + model(x).square().mean() * 16


@pytest.mark.parametrize(
    ('loss', 'most', 'claim'),
    [
        (summed_with_a_constant, 2, 'were a sum'),
        (summed_forces, 2, 'were a sum'),
        (lambda model, x: model(x).square().mean(), 2, 'were a mean'),
        (summed_with_a_constant, 1, None),
        (mean_and_sum, 2, None),
    ],
)
def test_a_splits_scale_is_claimed_only_where_it_holds(tmp_path, loss, most, claim):
    def weights(most):
        torch.manual_seed(0)
        model = nn.Linear(16, 16)

        def compute_loss(x):
            if len(x) > most and torch.is_grad_enabled():
                faults.fail_allocation()
            return loss(model, x)

        guard_for(model, log_dir=tmp_path).step(compute_loss, torch.randn(16, 16))
        return model.state_dict()

    split = weights(most)
    assert (claim or 'its scale may differ') in events_in(tmp_path, 'oom')[0]['message']
    if claim:
        assert_same(split, weights(16), atol=1e-4)


@pytest.mark.parametrize('kind', [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_the_optimizer_keeps_its_groups_while_it_steps_in_slices(kind):
    class Counting(kind):
        def step(self):
            self.param_groups[0]['steps'] = self.param_groups[0].get('steps', 0) + len(
                self.param_groups
            )
            super().step()

    def run(times):
        model = network()
        options = {} if kind is torch.optim.AdamW else dict(momentum=0.9)
        optimizer = Counting(model.parameters(), lr=0.01, foreach=True, **options)
        guard, _ = Guard(model, optimizer), Backward(model[0].weight, times)
        for rows in torch.randn(3, 8, 16):
            guard.step(lambda x: model(x).square().mean(), rows)
        assert optimizer.param_groups[0]['steps'] == 3
        return model.state_dict()

    assert_same(run(1), run(0))


@card.sized_for_the_cpu
def test_a_lighter_batch_is_not_taken_for_memory_that_came_back(caplog):
    """Both sizes are of one class, and the smaller needs a block less recomputed."""
    model = network()[1:-1]
    guard = guard_for(model, memory_limit='2MiB')
    with caplog.at_level(logging.INFO, 'mmoom'):
        for rows in [232] + [198] * 8:
            guard.step(lambda x: model(x).square().mean(), torch.randn(4, rows, 16))
    assert 'fitted with a lighter plan' in caplog.text and 'come back' not in caplog.text


def is_offloading():
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks('hooks are in use'):
            return False
    except RuntimeError:
        return True


def test_a_step_that_loses_a_sample_is_not_called_exact(tmp_path):
    model = network()

    def compute_loss(x):
        # Each sample fits alone, but not beside another's gradients. Any later step needs a plan.
        is_stock = 'forward' not in vars(model[1]) and not is_offloading()
        is_too_much = len(x) > 1 or model[0].weight.grad is not None or is_stock
        if is_too_much and torch.is_grad_enabled():
            faults.fail_allocation()
        return model(x).square().mean()

    guard_for(model, log_dir=tmp_path).step(compute_loss, torch.randn(2, 9, 16))
    rescue, skip = events_in(tmp_path, 'oom')
    assert not rescue['exact'] and 'same weights' not in rescue['message']
    assert "fits in memory alone, but didn't with the others" in skip['message']
