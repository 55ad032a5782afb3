"""A poisoned batch leaves no trace."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmoom.utils.torch_private import OperatorMode
from tests.support import faults, runs, zoo
from tests.support.data import file_name
from tests.support.runs import Call, assert_same

HOOK = dict(type='NaNSkipHook')


def skipped(run):
    return [event['iter'] - 1 for event in run.events('non_finite', 'skip')]


@pytest.mark.parametrize('model', ['toy', *zoo.EACH_MODEL])
def test_poisoned_batches_contribute_nothing(train, model):
    settings = dict(iters=6, optim=dict(clip_grad=dict(max_norm=5)))
    run = train(model, [HOOK], dataset=dict(faults={0: 'nan', 7: 'nan', 8: 'nan'}), **settings)
    reference = train(model, [faults.Omit({0, 3, 4})], **settings)
    assert skipped(run) == [0, 3, 4]
    assert_same(run.weights, reference.weights)
    assert_same(run.optimizer_state, reference.optimizer_state)
    assert f'{file_name(7)} has 3 NaN pixel values' in run.log
    for name, history in run.runner.message_hub.log_scalars.items():
        assert math.isfinite(history.mean()), name


@pytest.mark.parametrize(
    ('model', 'fault'),
    [
        ('rtmdet', 'huge'),
        pytest.param('retinanet', 'flat_box', marks=pytest.mark.quick),
        ('detr', 'nan_box'),
        ('yolox', 'huge'),
    ],
)
def test_bad_targets_and_absurd_pixels_contribute_nothing(train, model, fault):
    run = train(model, [HOOK], iters=3, dataset=dict(faults={3: fault}))
    assert skipped(run) == [1]
    assert_same(run.weights, train(model, [faults.Omit({1})], iters=3).weights)


def test_a_sampler_that_changes_itself_on_its_first_call_is_put_back(train):
    libra = dict(_delete_=True, type='CombinedSampler', num=32, pos_fraction=0.25)
    libra.update(
        add_gt_as_proposals=True,
        pos_sampler=dict(type='InstanceBalancedPosSampler'),
        neg_sampler=dict(type='IoUBalancedNegSampler', floor_thr=-1, floor_fraction=0, num_bins=3),
    )
    settings = dict(iters=2, changes={'train_cfg.rcnn.sampler': libra})
    poison = faults.Inject('roi_head.bbox_head.fc_cls', {0}, faults.to_nan)
    run = train('faster_rcnn', [HOOK, poison], **settings)
    assert skipped(run) == [0]
    assert_same(run.weights, train('faster_rcnn', [faults.Omit({0})], **settings).weights)


def test_an_assigner_that_two_skips_in_a_row_spoiled_is_put_back(train):
    assigner = type('Assigner', (), dict(__module__='toolbox.task_modules.assigners'))()
    assigner.average = 1.0

    def average(features):
        assigner.average = (assigner.average + features.mean().item()) / 2
        return features + 0 * assigner.average

    hooks = [
        Call(before_run=lambda runner: setattr(runner.model, 'assigner', assigner)),
        faults.Inject('backbone.0', {1, 2}, faults.to_nan),
        faults.Inject('backbone.1', range(5), average),
    ]
    assert skipped(train('toy', [HOOK, *hooks], iters=5)) == [1, 2]


def test_a_non_finite_gradient_behind_a_finite_loss_is_caught_before_clipping(train):
    optim = dict(clip_grad=dict(type='value', clip_value=1.0))  # it would hide an infinity
    poison = faults.Inject('backbone.0.0', {1}, lambda g: g + math.inf, backward=True)
    run = train('toy', [HOOK, poison], optim=optim)
    assert [event['where'] for event in run.events('non_finite', 'skip')] == ['gradients']
    assert_same(run.weights, train('toy', [faults.Omit({1})], optim=optim).weights)


def test_a_buffer_that_is_rebound_to_nan_is_put_back_and_a_mask_is_left_alone(train):
    def add_buffers(runner):
        head = runner.model.head
        head.register_buffer('total', torch.zeros(3))
        head.register_buffer('mask', torch.full((2,), -math.inf), persistent=False)

        def count(module, args, output):
            module.total = module.total + (math.nan if runner.iter == 2 else 1)

        head.register_forward_hook(count)

    run = train('toy', [HOOK, Call(before_run=add_buffers)])
    assert skipped(run) == [2]
    assert run.model.head.total.tolist() == [3, 3, 3]
    assert 'the buffer head.total became non-finite' in run.log


def test_nan_in_targets_that_the_loss_ignores_is_no_fault(train):
    dataset = dict(faults={1: 'nan_box'})  # the toy model reads only labels
    assert_same(train('toy', [HOOK], dataset=dataset).weights, train('toy').weights)


def test_nan_never_reaches_binary_cross_entropy(train):
    calls = []

    class Watch(OperatorMode):
        def dispatch(self, operator, args, kwargs):
            if operator is torch.ops.aten.binary_cross_entropy.default:
                calls.append(bool(args[0].isnan().any() or args[1].isnan().any()))
            return operator(*args, **kwargs)

    class Watched(faults.AroundStep):
        def around(self, runner, step, *args, **kwargs):
            with Watch():
                return step(*args, **kwargs)

    run = train('yolox', [HOOK, Watched()], iters=2, dataset=dict(faults={2: 'nan'}))
    assert skipped(run) == [1]
    assert len(calls) > 2 and not any(calls)


def test_a_users_assert_on_nan_is_a_skip(train):
    def check(cost):
        assert not torch.isnan(cost).any()

    run = train(
        'toy', [HOOK, faults.Inject('head', range(4), check)], dataset=dict(faults={2: 'nan'})
    )
    assert [event['where'] for event in run.events('non_finite', 'skip')] == ['exception']
    assert_same(run.weights, train('toy', [faults.Omit({1})]).weights)


@pytest.mark.parametrize(
    ('error', 'image'),
    [
        (ValueError('matrix contains invalid numeric entries'), None),
        (KeyError('nan'), 'nan'),
        (RuntimeError('mat1 and mat2 shapes cannot be multiplied'), 'nan'),
        (RuntimeError('CUDA error: device-side assert triggered (nan)'), 'nan'),
        (RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB'), 'nan'),
    ],
)
def test_other_errors_reach_the_user_unchanged(train, error, image):
    def fail(output):
        raise error

    with pytest.raises(type(error)) as raised:
        train('toy', [HOOK, faults.Inject('head', {1}, fail)], dataset=dict(faults={2: image}))
    assert raised.value is error


def test_a_fault_from_a_random_draw_does_not_repeat_for_ever(train):
    draws = []

    def unlucky(output):
        draws.append(float(torch.rand(())))
        return faults.to_nan(output) if draws[-1] == draws[0] else None

    run = train('toy', [HOOK, faults.Inject('head', range(1, 8), unlucky)], iters=8)
    assert skipped(run) == [1, 2]


def test_mmdets_loss_check_passes_when_the_first_batch_is_skipped(train):
    hooks = [HOOK, dict(type='CheckInvalidLossHook', interval=1)]
    run = train('retinanet', hooks, iters=2, dataset=dict(faults={0: 'nan'}))
    losses, _ = run.runner.message_hub.get_scalar('train/loss').data
    assert len(losses) == 1 and losses[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    'model', ['toy', 'rtmdet', 'yolox', 'detr', 'faster_rcnn', 'yolov7', 'oriented_rcnn']
)
def test_memory_is_flat_over_many_skips_while_a_hook_keeps_every_loss(train, model):
    kept, in_use, meter = [], [], faults.TensorMeter()
    skips = 200 if model == 'toy' else 20

    def keep_losses(runner):
        runner.model.register_forward_hook(lambda module, args, losses: kept.append(losses))

    class Count(faults.AroundStep):
        def around(self, runner, step, *args, **kwargs):
            if runner.iter % (skips // 10) > 1:  # it counts 20 steps, since counting is slow
                return step(*args, **kwargs)
            with meter:
                outputs = step(*args, **kwargs)
            in_use.append(meter.in_use())
            return outputs

    hooks = [dict(HOOK, max_consecutive=201, max_share=1), Call(before_train=keep_losses), Count()]
    dataset = dict(faults=dict.fromkeys(range(400), 'nan'))
    run = train(model, hooks, iters=skips, size=64, dataset=dataset)
    assert len(skipped(run)) == skips
    assert kept or model == 'detr'  # its matcher raises before there is a loss
    assert in_use[-1] - in_use[0] < meter.peak / 100


def test_the_graph_of_a_step_that_raised_is_freed_though_a_hook_keeps_its_output(train):
    kept, cap = [], faults.Cap()

    def check(scores):
        assert scores.isfinite().all()

    hooks = [HOOK, *(faults.Inject('head', range(6), use) for use in (kept.append, check)), cap]
    train('toy', hooks, iters=6, size=64, dataset=dict(faults=dict.fromkeys(range(12), 'nan')))
    assert len(kept) > 6
    assert cap.meter.in_use() < cap.meter.peak / 100


@settings(max_examples=25)
@given(
    kinds=st.lists(
        st.sampled_from([None, None, 'nan', 'loss', 'gradient']), min_size=3, max_size=9
    ),
    window=st.integers(1, 4),
    clip=st.sampled_from([None, dict(max_norm=0.1), dict(type='value', clip_value=0.01)]),
    optimizer=st.sampled_from([dict(type='SGD', momentum=0.9), dict(type='AdamW')]),
    epochs=st.sampled_from([None, 1]),
)
def test_any_mix_of_faults_accumulation_and_clipping_matches_a_reference(
    tmp_path_factory, kinds, window, clip, optimizer, epochs
):
    def at(*wanted):
        return {index for index, kind in enumerate(kinds) if kind in wanted}

    def run(hooks, **more):
        optim = dict(
            accumulative_counts=window,
            clip_grad=clip and dict(clip),
            optimizer=dict(optimizer, lr=0.01, weight_decay=0.1),
        )
        return runs.train(
            'toy',
            hooks,
            work_dir=tmp_path_factory.mktemp('mix'),
            iters=len(kinds),
            epochs=epochs,
            optim=optim,
            changes=dict(dropout=0.0),  # random state moves on after unexplained skips in a row
            param_scheduler=dict(type='ExponentialLR', gamma=0.8, by_epoch=False),
            **more,
        )

    hooks = [
        HOOK,
        faults.Inject('criterion', at('loss'), lambda loss: loss + math.inf),
        faults.Inject('backbone.2.0', at('gradient'), faults.to_nan, backward=True),
    ]
    guarded = run(
        hooks, dataset=dict(faults={2 * index + i: 'nan' for index in at('nan') for i in (0, 1)})
    )
    bad = at('nan', 'loss', 'gradient')
    reference = run([faults.Omit(bad)])
    assert set(skipped(guarded)) == bad
    assert_same(guarded.weights, reference.weights)
    torch.testing.assert_close(guarded.optimizer_state, reference.optimizer_state, rtol=0, atol=0)


def test_a_wrapper_that_skips_backward_on_nan_by_itself_no_longer_leaks(train):
    def run(hooks):
        kept, cap = [], faults.Cap()

        def patch(runner):
            wrapper, update = runner.optim_wrapper, runner.optim_wrapper.update_params
            wrapper.update_params = lambda loss: (
                update(loss) if loss.isfinite() else kept.append(loss)
            )

        poison = faults.Inject('criterion', range(1, 4), faults.to_nan)
        train('toy', [*hooks, Call(before_train=patch), poison, cap], size=64)
        return cap.meter.in_use() / cap.meter.peak

    assert run([HOOK]) < 0.02 and run([]) > 0.5


def test_backward_never_runs_on_a_non_finite_loss(train):
    gradients = faults.Inject('head', {1}, lambda _: None, backward=True)
    run = train('toy', [HOOK, gradients], dataset=dict(faults={2: 'nan', 3: 'nan'}))
    assert skipped(run) == [1] and gradients.fired == 0
