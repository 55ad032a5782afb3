"""A split whose loss has one normaliser needs no counting pass, and keeps the batch's update."""

import pytest
import torch

from tests.support import amp, card, counted, faults, runs
from tests.support.faults import AtMost
from tests.support.runs import ALL_HOOKS, DIVERGENCE, assert_same

BATCH = 7


def both(train, model=None, hooks=(*ALL_HOOKS, DIVERGENCE), atol=1e-6, optim=None, **settings):
    """The stock run, the split one, and the latter's forward passes, in batches an iteration."""

    def run(*hooks):
        its_optim = dict(optimizer=dict(type='SGD', lr=0.1), **(optim or {}))
        its_model = {'type': 'Counted', **(model or {})}
        return train(its_model, hooks, batch=BATCH, optim=its_optim, **settings)

    stock, forwards = run(), counted.Forwards()
    split = run(*hooks, forwards, AtMost(3))
    assert_same(split.weights, stock.weights, atol=atol)
    return stock, split, [count / BATCH for count in forwards.counts]


def logged(run, name):
    return run.runner.message_hub.get_scalar(f'train/{name}').data[0]


@pytest.mark.parametrize('window', [1, 3])
def test_each_sample_runs_once_and_the_update_and_the_log_are_the_batchs(train, window):
    optim = dict(accumulative_counts=window, clip_grad=dict(max_norm=0.1))
    stock, split, passes = both(train, optim=optim, dataset=dict(crowds={6: 9, 12: 5, 15: 7}))
    assert passes[1:] == [1, 1, 1]
    for name in ('loss', 'loss_cls', 'loss_size', 'grad_norm'):
        assert logged(split, name) == pytest.approx(logged(stock, name), rel=1e-5)
    event = split.events('oom', 'split')[0]
    assert "losses added up to the batch's" in event['message'] and not event['exact']


@pytest.mark.parametrize(
    'form', ['a mean too', 'only a gradient', 'a constant too', 'two counts', 'changed in place']
)
def test_a_step_whose_loss_has_another_form_is_run_again(train, form):
    model = dict(form=form, since=2 * BATCH)
    stock, split, passes = both(train, model, ALL_HOOKS, iters=3, optim=dict(accumulative_counts=3))
    assert passes[1] == 1 and passes[2] > 2
    assert logged(split, 'loss') == pytest.approx(logged(stock, 'loss'), rel=1e-5)


@pytest.mark.parametrize('form', ['shared', 'two counts'])
def test_a_loss_that_clamps_its_count_gets_the_batchs_as_a_tensor(train, form):
    one_positive = {**dict.fromkeys(range(BATCH, 2 * BATCH), 0), BATCH: 1}
    model = dict(form=form, at_first='clamped', since=2 * BATCH, per_box=one_positive)
    both(train, model, ALL_HOOKS, iters=3)


def test_a_term_that_a_part_without_positives_leaves_out_keeps_the_batchs_count(train):
    stock, split, _ = both(train, dict(per_box={10: 0, 11: 0}), ALL_HOOKS, iters=2)
    assert logged(split, 'loss') == pytest.approx(logged(stock, 'loss'), rel=1e-5)


@pytest.mark.parametrize(
    ('through', 'set_to_none'),
    [('wrapper', True), ('wrapper', False), ('optimizer', True), ('model', False), ('hand', True)],
)
def test_a_step_may_zero_its_gradients_before_backward(train, through, set_to_none):
    model = dict(type='ZeroesFirst', through=through, set_to_none=set_to_none)
    assert both(train, model, ALL_HOOKS, iters=2)[2][1] == 1


def test_a_module_that_ignores_the_normaliser_is_found_out(train):
    run = train(dict(type='Counted', form='ignored'), [*ALL_HOOKS, AtMost(2)], batch=4, iters=1)
    assert 'added up' not in run.events('oom', 'split')[0]['message']


def test_nothing_is_counted_until_a_loss_has_a_count(train):
    model = dict(at_first='uncounted', since=5 * BATCH)
    passes = both(train, model, ALL_HOOKS, iters=7)[2]
    assert min(passes[:5]) == 1 and min(passes[5:]) >= 2


@pytest.mark.parametrize(
    ('per_box', 'crowds'), [({13: 0}, {13: 200}), ({10: 5000}, {})], ids=['too large', 'too small']
)
def test_a_provisional_count_that_is_far_off_changes_nothing_in_float16(
    train, monkeypatch, per_box, crowds
):
    amp.enable(monkeypatch)
    optim = dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=4096.0))
    hooks, settings = [dict(type='AutoBatchHook')], dict(iters=3, dataset=dict(crowds=crowds))
    stock, split, passes = both(train, dict(per_box=per_box), hooks, 1e-3, optim, **settings)
    scales = [run.runner.optim_wrapper.loss_scaler.get_scale() for run in (stock, split)]
    assert scales == [4096, 4096] and passes[1] > 2 and passes[2] == 1


def test_a_nan_in_one_part_skips_the_batch_and_keeps_the_windows_gradients(train):
    settings = dict(batch=4, optim=dict(accumulative_counts=2))
    model, dataset = dict(type='Counted'), dict(faults={7: 'nan'})
    run = train(model, [*ALL_HOOKS, AtMost(2)], dataset=dataset, **settings)
    assert_same(run.weights, train(model, [faults.Omit({1})], **settings).weights, atol=1e-6)


def test_a_failure_after_the_correction_leaves_no_trace(train):
    def in_the_last_part(gradient):
        seen.append(len(gradient))
        if len(seen) == 3:
            faults.fail_allocation()

    seen = []
    failure = faults.Inject('head', {1}, in_the_last_part, backward=True)
    both(train, hooks=[*ALL_HOOKS, failure], optim=dict(accumulative_counts=2), iters=2)
    assert seen[:3] == [3, 2, 2] and len(seen) > 3


@pytest.mark.parametrize('model', ['retinanet'])
def test_retinanet_runs_each_image_once_also_if_they_are_padded(train, model):
    settings = dict(batch=4, size=64, iters=2, dataset=dict(sizes={1: 96, 6: 80}))
    forwards = counted.Forwards()
    run = train(model, [*ALL_HOOKS, forwards, AtMost(2)], **settings)
    assert_same(run.weights, train(model, **settings).weights, atol=1e-6)
    assert forwards.counts[1] == 4


@card.needs_cuda
def test_the_device_holds_only_the_running_parts_images(train):
    def note(_, args):
        held.append(args[0].untyped_storage().nbytes() // args[0][0].nbytes)
        allocated.append(torch.cuda.memory_allocated())

    held, allocated = [], []
    watch = runs.Call(before_train=lambda r: r.model.backbone.register_forward_pre_hook(note))
    card.clear()
    before = torch.cuda.memory_allocated()
    train(dict(type='Counted'), [*ALL_HOOKS, watch, AtMost(2)], batch=8, size=64, iters=1)
    assert held[-4:] == [2] * 4 and allocated[-1] - before < 8 * 3 * 64 * 64 * 4
