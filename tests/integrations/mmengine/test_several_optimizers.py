"""A GAN's train_step is one transaction. tests/integrations/test_contract.py has the basics."""

import pytest
import torch

from mmoom import TrainingStopped
from tests.support import amp, faults, gans
from tests.support.gans import Omit, gan, state_of
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, assert_same, build

HOOKS = [*ALL_HOOKS, DIVERGENCE]


@pytest.fixture
def train_gan(train):
    def call(model, hooks=(), optim=None, iters=7, **settings):
        return train(model, hooks, optim=gans.optim(**(optim or {})), iters=iters, **settings)

    return call


def after_an_update(style, iterations, change, **arguments):
    """A fault in a backward that comes after the step's first update."""
    late = 'discriminator.0.1' if style == 'two_backwards' else 'generator.1'
    return gans.WhileTraining(late, iterations, change, backward=True, **arguments)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_whole(run):
    assert not run.events('rollback') and 'could not' not in run.log


def logged(run, name):
    return run.runner.message_hub.get_scalar(f'train/{name}').data[0].tolist()


@pytest.mark.parametrize(
    ('style', 'every', 'counts'),
    [
        ('one_graph', 2, 2),
        ('by_hand', 1, 1),
        slow('alternating', 3, 3),
        slow('two_backwards', 1, 1),
        slow('penalty', 1, 1),
    ],
)
def test_faults_after_the_first_update_leave_no_trace(train_gan, style, every, counts):
    model, optim = gan(style, every=every), dict(accumulative_counts=counts)
    first, last = every - 1, 5
    failure = after_an_update(style, {first, 11}, faults.fail_allocation, times=1)
    nan = after_an_update(style, {last}, faults.to_nan)
    run = train_gan(model, [*HOOKS, failure, nan], optim, iters=12)
    reference = train_gan(model, [Omit({last})], optim, iters=12)
    assert failure.fired == 2 and len(run.events('non_finite', 'skip')) == 1
    assert_same(state_of(run), state_of(reference))
    assert logged(run, 'grad_norm') == logged(reference, 'grad_norm')
    assert logged(run, 'loss_d') == logged(reference, 'loss_d')
    assert_whole(run)


def test_a_nan_in_gradients_that_wait_for_a_later_update_is_skipped_at_once(train_gan):
    nan = faults.Inject('discriminator.0', {0}, faults.to_nan, backward=True)
    model, optim = gan(every=3), dict(accumulative_counts=3)
    run = train_gan(model, [*HOOKS, nan], optim)
    assert_same(state_of(run), state_of(train_gan(model, [Omit({0})], optim)))


@pytest.mark.parametrize('side', ['generator', slow('discriminator')])
def test_an_update_that_runs_out_of_memory_half_way_is_made_again(train_gan, side):
    due = {0, 4}

    def break_update(runner):
        optimizer = runner.optim_wrapper[side].optimizer
        step = optimizer.step

        def step_and_fail():
            step()
            if runner.iter in due:
                due.remove(runner.iter)
                faults.fail_allocation()

        optimizer.step = step_and_fail

    run = train_gan(gan(), [*HOOKS, Call(before_train=break_update)])
    assert not due
    assert_same(state_of(run), state_of(train_gan(gan())))


@pytest.mark.parametrize('style', ['penalty', slow('one_graph')])
def test_blocks_are_recomputed_to_fit_a_limit(train_gan, style):
    model, settings, free = gan(style, depth=8), dict(iters=3, size=32), faults.Cap()
    stock = train_gan(model, [free], **settings)
    run = train_gan(model, [*HOOKS, faults.Cap(free.meter.peak * 0.75)], **settings)
    assert run.events('oom', 'recompute') or run.events('oom', 'offload')
    assert_same(state_of(run), state_of(stock))
    assert_whole(run)


def test_a_batch_that_would_fit_in_parts_is_skipped_and_not_split(train_gan):
    def fits_in_parts(images):
        if len(images) > 2:
            faults.fail_allocation()

    run = train_gan(gan(), [*HOOKS, faults.Inject('generator.3', {2}, fits_in_parts)], batch=4)
    assert len(run.events('oom', 'skip')) == 1 and not run.events('oom', 'split')
    assert_same(state_of(run), state_of(train_gan(gan(), [Omit({2})], batch=4)))


@pytest.mark.parametrize('counts', [slow(1), 3])
def test_each_scaler_drops_its_own_overflows_as_in_the_stock_run(train_gan, monkeypatch, counts):
    amp.enable(monkeypatch)
    scale = dict(init_scale=2.0**22, backoff_factor=0.1, growth_interval=3)
    optim = dict(type='AmpOptimWrapper', loss_scale=scale, accumulative_counts=counts)
    failure = faults.Inject('generator.1', {7}, faults.fail_allocation, backward=True, times=1)
    hooks = [*HOOKS, failure, faults.Inject('generator.3', {8}, faults.to_nan)]
    run = train_gan(gan(), hooks, optim, iters=12)
    assert run.events('non_finite', 'overflow') and failure.fired
    assert_same(state_of(run), state_of(train_gan(gan(), [Omit({8})], optim, iters=12)))


def test_a_bad_sample_is_named_and_later_left_out_of_its_batch(train_gan):
    dataset = dict(faults=dict.fromkeys(range(5, 21, 4), 'nan'))
    run = train_gan(gan(), HOOKS, batch=4, iters=6, dataset=dataset)
    assert 'image_0005.png' in run.log and len(run.events('non_finite', 'skip')) == 3
    assert [event['iter'] for event in run.events('data') if event['action'] != 'summary'] == [5]
    assert run.model.generator_steps == 2 * 3
    assert_whole(run)


@pytest.mark.parametrize('hooks', [HOOKS, ALL_HOOKS], ids=['divergence', 'skips_only'])
def test_restless_losses_are_no_spikes(train_gan, hooks):
    def leaps():
        return faults.Inject('discriminator.2', {12, 13, 14, 15}, lambda scores: scores * 1e5)

    run = train_gan(gan(), [*hooks, leaps()], iters=18)
    assert max(logged(run, 'loss_d')) > 1000 * logged(run, 'loss_d')[0]
    assert not run.events('divergence') and 'a spike' not in run.log
    assert_same(state_of(run), state_of(train_gan(gan(), [leaps()], iters=18)))


def test_an_image_far_out_of_range_is_a_spike(train_gan):
    run = train_gan(gan(), HOOKS, iters=15, dataset=dict(faults={26: 'bright'}))
    assert [event['iter'] for event in run.events('divergence', 'skip')] == [14]
    assert_same(state_of(run), state_of(train_gan(gan(), [Omit({13})], iters=15)))


def test_both_sides_and_their_optimizers_are_rewound(train_gan):
    def ruin(runner):
        for group in runner.optim_wrapper['generator'].param_groups:
            group['lr'] = 1e30 if runner.iter == 4 else 2e-3

    run = train_gan(gan('one_graph'), [*HOOKS, Call(before_train_iter=ruin)], iters=8)
    [event] = run.events('divergence', 'rewind')
    assert event['iter'] == 8 and event['to'] == 1
    untrained = train_gan(gan('one_graph'), [Omit({0})], iters=1)
    assert_same(run.weights, untrained.weights)
    assert not any(one.optimizer.state for one in run.runner.optim_wrapper.values())


@pytest.mark.only_on('cpu', reason="a GPU's allocator keeps the memory itself")
def test_large_copies_reuse_the_last_steps_memory_until_a_fault(train_gan, monkeypatch):
    clone, fresh = torch.Tensor.clone, []

    def counted(tensor, *args, **kwargs):
        fresh[-1] += tensor.shape == (64, 64, 3, 3)
        return clone(tensor, *args, **kwargs)

    model, settings = gan('one_graph', width=64, depth=2), dict(iters=7, size=4)
    reference = train_gan(model, [Omit({4})], **settings)
    hooks = [Call(before_train_iter=lambda _: fresh.append(0)), dict(type='NaNSkipHook')]
    hooks.append(Call(before_train=lambda _: monkeypatch.setattr(torch.Tensor, 'clone', counted)))
    run = train_gan(model, [*hooks, after_an_update('one_graph', {4}, faults.to_nan)], **settings)
    gradients = 2 * (torch.__version__ < '2')  # its zero_grad keeps them, so they are copied
    counts = [fresh[index] - gradients for index in (2, 3, 5, 6)]
    assert counts == [0, 0, 7, 0]  # 3 weights, 4 Adam moments
    assert_same(state_of(run), state_of(reference))


def during_each_step(call):
    """`call` is given the runner and the step."""

    def wrap(runner):
        step = runner.model.train_step
        runner.model.train_step = lambda *args, **more: call(runner, lambda: step(*args, **more))

    return Call(before_train=wrap)


def assert_late_faults_leave_no_trace(train_gan, hook):
    nan = after_an_update('alternating', {3}, faults.to_nan)
    failure = after_an_update('alternating', {2}, faults.fail_allocation, times=1)
    run = train_gan(gan(), [*HOOKS, hook(), failure, nan], iters=5)
    reference = train_gan(gan(), [hook(), Omit({3})], iters=5)
    assert_same(state_of(run), state_of(reference))
    assert_whole(run)
    return run, reference


def test_a_network_that_the_step_puts_in_eval_mode_for_a_while_gets_its_mode_back(train_gan):
    def in_eval_mode(runner, step):
        runner.model.generator_steps += runner.model.discriminator.training
        runner.model.discriminator.eval()
        outputs = step()
        runner.model.discriminator.train()
        return outputs

    assert_late_faults_leave_no_trace(train_gan, lambda: during_each_step(in_eval_mode))


def test_what_the_step_logs_itself_is_taken_back(train_gan):
    def logging(runner, step):
        runner.message_hub.update_scalar('train/own', runner.iter)
        return step()

    run, _ = assert_late_faults_leave_no_trace(train_gan, lambda: during_each_step(logging))
    assert logged(run, 'own') == [0, 1, 2, 4]


def test_schedulers_that_the_model_keeps_in_a_dict_go_back(train_gan):
    def scheduling(runner, step):
        kinds, optimizer = torch.optim.lr_scheduler, runner.optim_wrapper['generator'].optimizer
        if runner.iter == 0:
            runner.model.schedules = dict(own=kinds.LambdaLR(optimizer, lambda count: 0.5**count))
        runner.model.schedules['own'].step()
        return step()

    assert_late_faults_leave_no_trace(train_gan, lambda: during_each_step(scheduling))


def test_an_optimizer_that_a_hook_puts_in_later_is_rewound(train_gan):
    def replace_and_ruin(runner):
        wrapper = runner.optim_wrapper['generator']
        if runner.iter == 2:
            wrapper.optimizer = torch.optim.Adam(runner.model.generator.parameters())
        wrapper.param_groups[0]['lr'] = 1e30 if runner.iter == 4 else 2e-3

    run = train_gan(gan('one_graph'), [*HOOKS, Call(before_train_iter=replace_and_ruin)], iters=8)
    assert run.events('divergence', 'rewind')
    assert not run.runner.optim_wrapper['generator'].optimizer.state


def test_a_fault_that_stays_stops_the_run_with_the_weights_from_before_it(tmp_path, train_gan):
    nan = after_an_update('alternating', range(2, 9), faults.to_nan)
    hooks = [dict(type='NaNSkipHook', max_consecutive=3), nan]
    run = build(gan(), hooks, optim=gans.optim(), iters=9, work_dir=tmp_path / 'stopped')
    with pytest.raises(TrainingStopped, match='non-finite'):
        run.runner.train()
    [file] = (tmp_path / 'stopped').glob('*.pth')
    saved = torch.load(file, weights_only=False)['state_dict']
    assert_same(saved, train_gan(gan(), iters=2).weights)
    assert run.log.count('no step is saved for `mmoom replay`') == 1


def test_a_stopped_run_resumes_exactly_in_the_middle_of_a_window(train_gan):
    model, optim = gan('one_graph', every=2), dict(accumulative_counts=2)
    saving = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3))
    schedule = dict(param_scheduler=dict(type='ExponentialLR', gamma=0.9, by_epoch=False))
    whole = train_gan(model, [dict(type='GuardHook')], optim, default_hooks=saving, **schedule)
    settings = dict(resume=True, load_from=f'{whole.runner.work_dir}/iter_3.pth')
    resumed = train_gan(model, [dict(type='GuardHook')], optim, **settings, **schedule)
    assert resumed.events('resume', 'exact')
    assert_same(state_of(resumed), state_of(train_gan(model, [], optim, **schedule)))
