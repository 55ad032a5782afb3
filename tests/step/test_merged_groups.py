"""Groups with equal settings are stepped together, and nothing but the count of calls shows it."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn, optim

from mmoom import Guard
from mmoom.step.merged_groups import merged_groups
from mmoom.utils.torch_patches import CAN_REGROUP
from tests.support import card, devices, faults, gans, syncs
from tests.support.runs import ALL_HOOKS, Call, assert_same

pytestmark = pytest.mark.skipif(not CAN_REGROUP, reason='groups are merged from torch 2.1 on')
STEPS = 4


def weights(count=6, shape=(3, 5), **options):
    values = torch.Generator().manual_seed(0)
    made = (torch.randn(shape, generator=values, **options) for _ in range(count))
    return [nn.Parameter(one.to(devices.device())) for one in made]


def one_group_each(parameters, kind=optim.AdamW, **settings):
    groups = [dict(params=[p], lr=0.01 * (1 + i % 2), name=i) for i, p in enumerate(parameters)]
    return kind(groups, **{'foreach': True, **settings})


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group['params']]


def give_gradients(optimizer, step=0):
    for index, parameter in enumerate(parameters_of(optimizer)):
        parameter.grad = (parameter.detach() * (step + index + 1)).sin()


def compared(build, before_step=give_gradients):
    """Assert equal results. Return the last step's foreach calls, stock and merged."""
    stock, merged, counts = build(), build(), []
    for step in range(STEPS):
        for optimizer in (stock, merged):
            before_step(optimizer, step)
        with syncs.foreach_calls(counts):
            stock.step()
        with syncs.foreach_calls(counts), merged_groups(merged):
            merged.step()
    results = [(parameters_of(one), one.state_dict()['state']) for one in (stock, merged)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return counts[-2:]


@pytest.mark.parametrize(
    ('name', 'settings'),
    [
        ('SGD', dict(lr=0.1)),
        ('SGD', dict(lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.1)),
        ('SGD', dict(lr=0.1, momentum=0.9, nesterov=True, maximize=True)),
        ('Adam', dict(amsgrad=True, weight_decay=0.1, betas=[0.8, 0.9])),
        *(
            (name, {})
            for name in ['AdamW', 'Adadelta', 'Adagrad', 'Adamax', 'NAdam', 'RAdam', 'Rprop']
        ),
        ('RMSprop', dict(centered=True, momentum=0.5)),
    ],
)
def test_six_groups_with_two_rates_take_a_third_of_the_calls(name, settings):
    stock, merged = compared(lambda: one_group_each(weights(), getattr(optim, name), **settings))
    assert stock == 3 * merged > 0


@pytest.mark.parametrize(
    ('name', 'settings'), [('Adam', {}), ('ASGD', {}), ('SGD', dict(lr=0.1, momentum=0.9))]
)
def test_parameters_that_miss_steps_keep_their_own_counts_and_buffers(name, settings):
    def with_gaps(optimizer, step):
        give_gradients(optimizer, step)
        for parameter in parameters_of(optimizer)[step : step + 3]:
            parameter.grad = None

    compared(lambda: one_group_each(weights(8), getattr(optim, name), **settings), with_gaps)


def test_each_dtype_is_merged_on_its_own():
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.complex64)
    stock, merged = compared(
        lambda: one_group_each([one for dtype in dtypes for one in weights(4, dtype=dtype)])
    )
    assert stock == 2 * merged


@pytest.mark.skipif(torch.__version__ < '2.4', reason='older torch fuses only on a GPU')
def test_fused_steps_are_merged():
    stock, merged = compared(lambda: one_group_each(weights(), foreach=None, fused=True))
    assert stock == 3 * merged > 0


@pytest.mark.skipif(torch.__version__ < '2.4', reason='older torch fuses only on a GPU')
def test_a_fused_step_gets_the_scalers_scale_and_drops_an_overflow():
    def with_a_scale(optimizer, step):
        give_gradients(optimizer, step)
        optimizer.grad_scale = torch.tensor(8.0, device=devices.device())  # as GradScaler sets them
        optimizer.found_inf = torch.tensor(float(step == 2), device=devices.device())

    stock, merged = compared(
        lambda: one_group_each(weights(), foreach=None, fused=True), with_a_scale
    )
    assert stock == 3 * merged


@card.needs_cuda
@pytest.mark.parametrize('is_shared', [True, False])
def test_tensor_rates_are_equal_only_if_they_are_one_tensor(is_shared):
    def build():
        rates = [torch.tensor(0.1, device=devices.device()) for _ in range(4)]
        groups = [
            dict(params=[p], lr=rates[0 if is_shared else i]) for i, p in enumerate(weights(4))
        ]
        return optim.Adam(groups, capturable=True)

    stock, merged = compared(build)
    assert stock == merged * (4 if is_shared else 1)


def test_a_numpy_rate_is_not_a_float_of_the_same_value():
    def build():
        groups = [dict(params=[p], lr=lr) for p, lr in zip(weights(2), (np.float32(0.5), 0.5))]
        return optim.AdamW(groups, foreach=True)

    stock, merged = compared(build)
    assert stock == merged


@pytest.mark.parametrize('how', ['the same parameter', 'a view'])
def test_groups_that_share_weights_keep_their_order(how):
    def build():
        parameters = weights(3)
        optimizer = one_group_each(parameters, weight_decay=0.5)
        shared = parameters[1] if how == 'the same parameter' else nn.Parameter(parameters[1][1:])
        optimizer.param_groups[2]['params'] = [shared]
        optimizer.param_groups.append(dict(optimizer.param_groups[1], params=parameters[2:]))
        return optimizer

    stock, merged = compared(build)
    assert stock == merged


@pytest.mark.only_on('cpu', 'cuda', reason='the simulated device has no sparse tensors')
def test_a_sparse_gradient_leaves_the_others_on_their_kernels():
    def one_sparse(optimizer, step):
        give_gradients(optimizer, step)
        first = parameters_of(optimizer)[0]
        first.grad = first.grad.to_sparse()

    assert compared(lambda: one_group_each(weights(), optim.SGD, lr=0.1), one_sparse) == [5, 2]


@pytest.mark.parametrize('odd', ['gradient', 'state', 'subclass'])
def test_a_tensor_that_cudas_fast_kernels_refuse_stays_in_its_own_group(odd):
    class Subclass(nn.Parameter):
        """As a DTensor is."""

    def build():
        parameters = weights()
        if odd == 'subclass':
            parameters[0] = Subclass(parameters[0].detach())
        return one_group_each(parameters)

    def with_other_strides(optimizer, step):
        give_gradients(optimizer, step)
        first = parameters_of(optimizer)[0]
        if odd == 'gradient':
            first.grad = first.grad.t().contiguous().t()
        elif odd == 'state' and step:
            state = optimizer.state[first]
            state['exp_avg'] = state['exp_avg'].t().contiguous().t()

    stock, merged = compared(build, with_other_strides)
    assert stock == 2 * merged


def test_hooks_and_schedulers_see_the_users_optimizer():
    def build():
        optimizer = one_group_each(weights())
        own = optimizer.param_groups

        def check(given, args, kwargs):
            assert given is optimizer and [*args] == [optimizer] and args == (optimizer,)
            assert given.param_groups is own and len(own) == 6

        optimizer.register_step_pre_hook(check)
        optimizer.register_step_pre_hook(lambda *_: own[0].update(lr=0.5))
        optimizer.register_step_post_hook(check)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    stock, merged = compared(build)
    assert stock == 2 * merged


def test_a_hook_can_remove_itself_as_it_runs():
    def build():
        optimizer = one_group_each(weights())
        handle = optimizer.register_step_pre_hook(lambda *_: handle.remove())
        return optimizer

    stock, merged = compared(build)
    assert stock == 3 * merged


@pytest.mark.parametrize('style', ['alternating', 'by_hand'])
def test_each_of_several_optimizers_is_merged_and_rolled_back(train, style):
    def run(*hooks):
        settings = gans.optim(paramwise_cfg=dict(bias_lr_mult=2))
        counter = syncs.EachIteration(syncs.foreach_calls)
        hooks = [*hooks, Call(before_train=use_foreach), counter]
        return gans.state_of(train(gans.gan(style), hooks, optim=settings)), counter.counts[-1]

    def use_foreach(runner):
        for wrapper in runner.optim_wrapper.values():
            for group in wrapper.optimizer.param_groups:
                group['foreach'] = True

    fail = dict(change=faults.fail_allocation, backward=True, times=1)
    after_an_update = gans.WhileTraining('generator.1', {1}, **fail)
    (expected, stock), (result, merged) = run(), run(*ALL_HOOKS, after_an_update)
    assert_same(result, expected)
    assert after_an_update.fired and merged < stock  # which includes mmoom's own calls


def test_a_subclass_sees_its_own_groups():
    class ByLayer(optim.AdamW):
        def step(self):
            assert [group['name'] for group in self.param_groups] == list(range(6))
            super().step()

    compared(lambda: one_group_each(weights(), ByLayer))


def test_a_closure_gives_the_gradients():
    stock, merged = one_group_each(weights()), one_group_each(weights())
    for step in range(STEPS):
        stock.step(lambda step=step: give_gradients(stock, step))
        with merged_groups(merged):
            merged.step(lambda step=step: give_gradients(merged, step))
        merged.zero_grad()
    torch.testing.assert_close(parameters_of(merged), parameters_of(stock), rtol=0, atol=0)


def test_an_error_in_the_step_leaves_the_optimizer_as_it_was(monkeypatch):
    optimizer = one_group_each(weights())
    give_gradients(optimizer)
    optimizer.step()
    groups = optimizer.state_dict()['param_groups']
    monkeypatch.setattr(torch, '_foreach_sqrt', lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), merged_groups(optimizer):
        try:
            optimizer.step()
        finally:
            assert optimizer.state_dict()['param_groups'] == groups
    assert not list(optimizer._optimizer_step_pre_hooks.values())


@pytest.mark.only_on('simulated', reason='it shrinks the segments')
def test_with_room_only_for_the_stock_steps_temporaries_nothing_is_merged(monkeypatch):
    card.clear()
    monkeypatch.setattr('tests.support.simulated_cuda.memory.unit', 2**10)
    optimizer = one_group_each(weights(8, shape=(2**17,)), foreach=None)
    give_gradients(optimizer)
    optimizer.step()
    card.clear()
    counts, failures = [], card.failed_allocations()
    with card.of_size(torch.cuda.memory_reserved() + 2**20):
        for _ in range(2):
            with syncs.foreach_calls(counts), merged_groups(optimizer):
                optimizer.step()
        with syncs.foreach_calls(counts):
            optimizer.step()
    assert len(set(counts)) == 1 and card.failed_allocations() == failures + 1


@pytest.mark.slow
@pytest.mark.only_on('cpu', reason='the compiler needs a real device')
@pytest.mark.skipif(torch.__version__ < '2.4', reason="older torch can't compile these steps")
@pytest.mark.parametrize('compiled', ['the step', 'its caller'])
def test_a_compiled_step_gets_the_same_graphs(compiled):
    def sizes_of_graphs(around):
        torch.compiler.reset()
        optimizer, sizes = one_group_each(weights(4)), []
        compile = torch.compile(
            backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph
        )
        step = compile(optimizer.step) if compiled == 'the step' else optimizer.step

        def update():
            with around(optimizer):
                step()

        update = update if compiled == 'the step' else compile(update)
        for index in range(STEPS):
            give_gradients(optimizer, index)
            update()
        return sizes

    assert sizes_of_graphs(merged_groups) == sizes_of_graphs(lambda _: nullcontext()) != []


def test_a_gradient_that_a_step_hook_adds_after_the_survey_is_used():
    def train(guarded):
        model = nn.ParameterList(weights())
        optimizer = one_group_each(model)
        optimizer.register_step_pre_hook(lambda *_: setattr(model[0], 'grad', model[1].grad * 2))

        def compute_loss(inputs):
            return sum((weight * inputs).square().sum() for weight in list(model)[1:])

        guard, counts = Guard(model, optimizer) if guarded else None, []
        for _ in range(STEPS):
            inputs = torch.ones(3, 5, device=devices.device())
            with syncs.foreach_calls(counts):
                if guard:
                    guard.step(compute_loss, inputs)
                else:
                    compute_loss(inputs).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return model.state_dict(), counts[-1]

    (expected, stock), (result, merged) = train(False), train(True)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert merged < stock / 2
