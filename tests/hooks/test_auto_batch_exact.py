"""Rescues that end with the same weights."""

import gc
import random
import re
import traceback

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import MODELS
from torch import nn

from mmoom import AutoBatchHook, TrainingStopped
from mmoom.utils.torch_private import OperatorMode
from tests.diagnose.cases import MIG
from tests.support import card, faults, runs
from tests.support.runs import ALL_HOOKS, EXACT, Call, assert_same, stock_and_capped
from tests.support.toy import Toy

HOOK = dict(type='AutoBatchHook')
TOY = dict(batch=4, size=32)


@pytest.mark.parametrize(
    ('model', 'share'),
    [
        pytest.param('rtmdet', 0.4, marks=pytest.mark.quick),
        ('oriented_rcnn', 0.4),
        ('yolov7', 0.55),
        ('detr', 0.65),
        ('retinanet', 0.65),
    ],
)
def test_real_detectors_reach_the_same_weights_in_a_share_of_the_memory(train, model, share):
    stock, capped = stock_and_capped(train, model, share, iters=3, batch=8, size=192)
    assert capped.events('oom', 'recompute') or capped.events('oom', 'offload')
    assert_same(capped.weights, stock.weights, atol=1e-6)


@pytest.mark.parametrize(
    ('model', 'changes'),
    [
        ('toy', {}),  # dropout, in-place ReLU and live BatchNorm
        ('yolox', {}),  # its preprocessor resizes at random, and the targets in place
        ('faster_rcnn', {'backbone.norm_eval': False}),  # frozen stages and a random sampler
        (
            'retinanet',
            {'backbone.with_cp': True, 'backbone.norm_eval': False, 'backbone.frozen_stages': -1},
        ),
    ],
)
def test_recomputing_is_bit_exact_with_accumulation_and_clipping(train, model, changes):
    optim = dict(accumulative_counts=2, clip_grad=dict(max_norm=1))
    size = dict(toy=32, yolox=128).get(model, 256)
    stock, capped = stock_and_capped(
        train, model, 0.9, ALL_HOOKS, changes=changes, optim=optim, batch=4, size=size
    )
    assert capped.events('oom', 'recompute')
    assert_same(capped.weights, stock.weights)
    assert_same(capped.optimizer_state, stock.optimizer_state)


DYNAMIC_RCNN = {
    'roi_head.type': 'DynamicRoIHead',
    'roi_head.bbox_head.loss_bbox': dict(type='SmoothL1Loss', beta=1.0),
    'train_cfg.rcnn.dynamic_rcnn': dict(
        iou_topk=5, beta_topk=10, update_iter_interval=2, initial_iou=0.1, initial_beta=0.01
    ),
}
DROP_BLOCK = {
    'backbone.depth': 50,
    'neck.in_channels': [64, 128, 256, 512],
    'backbone.plugins': [
        dict(
            cfg=dict(type='DropBlock', drop_prob=0.3, block_size=1, warmup_iters=8),
            position='after_conv2',
        )
    ],
}


@pytest.mark.parametrize('changes', [DYNAMIC_RCNN, DROP_BLOCK], ids=['dynamic_rcnn', 'drop_block'])
@pytest.mark.toolbox
def test_a_retry_is_bit_exact_where_forward_counts_or_keeps_a_history(train, changes):
    late = faults.Inject('neck.fpn_convs.0', {1}, faults.fail_allocation, backward=True, times=1)
    run = train('faster_rcnn', [EXACT, late], changes=changes)
    assert late.fired == 1 and not run.events('rollback')
    assert_same(run.weights, train('faster_rcnn', changes=changes).weights)


def test_a_counter_and_a_list_are_put_back(train):
    def count(head, *_):
        head.calls += 1
        head.seen.append(head.calls)

    def add_counts(runner):
        runner.model.head.calls, runner.model.head.seen = 0, []
        runner.model.head.register_forward_hook(count)

    late = faults.Inject('head', {1, 2}, faults.fail_allocation, backward=True, times=1)
    run = train('toy', [HOOK, Call(before_train=add_counts), late])
    assert late.fired == 2 and run.model.head.seen == [1, 2, 3, 4]


class Noisy(nn.Module):
    """Draws from NumPy and Python, and counts its calls."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return (x * (np.random.rand() + random.random() + self.calls % 2)).tanh().exp().sin()


class Centred(nn.Module):
    """Mixes the samples, with nothing about it to show that."""

    def forward(self, x):
        return (x - x.mean(0)).tanh().exp().sin()


class Doubled(nn.Module):
    def forward(self, x):
        return (2 * x).tanh().exp().sin()


class Overwritten(nn.Module):
    """Changes its block's input in place, after the block has returned."""

    def __init__(self):
        super().__init__()
        self.block = Doubled()

    def forward(self, x):
        x = x + 1
        return x.add_(self.block(x))


@MODELS.register_module(force=True)
class Awkward(Toy):
    def __init__(self, layer):
        super().__init__(dropout=0.0, frozen_norm=True)
        for block in self.backbone:
            block[0] = nn.utils.spectral_norm(block[0])  # its output depends on a buffer it updates
            block[5] = dict(noisy=Noisy, centred=Centred, overwritten=Overwritten)[layer]()


@pytest.mark.parametrize('layer', ['noisy', 'centred', 'overwritten'])
def test_blocks_with_hidden_state_stay_right(train, layer):
    stock, capped = stock_and_capped(train, dict(type='Awkward', layer=layer), 0.6, **TOY)
    assert capped.events('oom', 'recompute')
    assert_same(capped.weights, stock.weights)


def test_a_block_runs_in_chunks_unless_it_mixes_samples_however_faintly(train, without_offloading):
    @MODELS.register_module(force=True)
    class Deep(Toy):
        def __init__(self, mixes):
            super().__init__(dropout=0.0, frozen_norm=True, depth=8)
            self.backbone[0][5] = Centred() if mixes else Doubled()

    settings = dict(batch=8, size=32)
    stock, capped = stock_and_capped(train, dict(type='Deep', mixes=False), 0.25, **settings)
    assert capped.events('oom', 'recompute')[-1]['plan']['recompute']['backbone'] > 1
    assert_same(capped.weights, stock.weights, atol=1e-6)
    with pytest.raises(TrainingStopped, match='no exact plan fits'):
        stock_and_capped(train, dict(type='Deep', mixes=True), 0.25, **settings)


def test_no_more_is_recomputed_than_the_shortfall_needs(train):
    def recomputed(share):
        counters = [faults.Inject(f'backbone.{i}.0', {2}, lambda _: None) for i in range(8)]
        stock_and_capped(
            train, 'toy', share, [EXACT, *counters], changes=dict(depth=8), iters=3, **TOY
        )
        return sum(counter.fired - 1 for counter in counters)

    assert recomputed(0.93) <= 2 < 5 <= recomputed(0.4)


@settings(max_examples=20)
@given(
    where=st.floats(0, 1, exclude_max=True),
    iteration=st.integers(0, 3),
    model=st.sampled_from(['toy', 'toy', 'rtmdet']),
)
@pytest.mark.slow
def test_a_failure_at_any_operator_is_retried_to_the_clean_step(
    tmp_path_factory, where, iteration, model
):
    class Failing(OperatorMode):
        def __init__(self, fail_at):
            super().__init__()
            self.fail_at, self.count, self.counting = fail_at, 0, False

        def dispatch(self, operator, args, kwargs):
            self.count += self.counting
            if self.counting and self.count - 1 == self.fail_at:
                callers = [frame.name for frame in traceback.extract_stack()]
                self.hit_our_own = 'if_it_fits' in callers
                faults.fail_allocation()
            return operator(*args, **kwargs)

    class Watch(faults.AroundStep):
        """Counts from the preprocessor to the end of backward."""

        def __init__(self, fail_at=None):
            super().__init__()
            self.mode = Failing(fail_at)

        def before_train(self, runner):
            def start(*_):
                self.mode.counting = True

            def backward(*args, backward=runner.optim_wrapper.backward):
                try:
                    backward(*args)
                finally:
                    self.mode.counting = False

            runner.model.data_preprocessor.register_forward_pre_hook(start)
            runner.optim_wrapper.backward = backward

        def around(self, runner, step, *args, **kwargs):
            if runner.iter != iteration:
                return step(*args, **kwargs)
            self.mode.counting = False
            with self.mode:
                return step(*args, **kwargs)

    def run(*hooks):
        work_dir, optim = tmp_path_factory.mktemp('any'), dict(accumulative_counts=2)
        size = 16 if model == 'toy' else 64
        return runs.train(model, hooks, work_dir=work_dir, size=size, optim=optim)

    counter = Watch()
    clean = run(counter)
    retried = run(*ALL_HOOKS[:2], watch := Watch(int(where * counter.mode.count)))
    # One of mmoom's own copies or checks is made again by itself, and is no event.
    expected = [] if watch.mode.hit_our_own else [iteration + 1]
    assert [event['iter'] for event in retried.events('oom')][:1] == expected
    assert_same(retried.weights, clean.weights)
    assert_same(retried.optimizer_state, clean.optimizer_state)


def test_targets_that_the_loss_changed_in_place_are_restored(train):
    failure = faults.Inject('backbone.stage1', {1}, faults.fail_allocation, backward=True, times=1)
    assert_same(train('yolov7', [HOOK, failure], size=64).weights, train('yolov7', size=64).weights)
    assert failure.fired == 1


@card.sized_for_the_cpu
def test_memory_limit_caps_the_run_and_keeps_the_weights(train):
    free, watch = faults.Cap(), faults.Cap()
    stock = train('toy', [free], **TOY)
    limit = free.meter.peak * 0.7
    capped = train('toy', [dict(HOOK, memory_limit=f'{limit / 1024:.0f} KiB'), watch], **TOY)
    assert 'memory_limit allows' in capped.events('oom', 'recompute')[0]['error']
    # The limit refuses a tensor just after making it, and the outer meter sees that one.
    assert watch.meter.peak <= limit + 4 * 8 * 32 * 32 * 4 < free.meter.peak
    assert_same(capped.weights, stock.weights)


def test_garbage_is_collected_before_anything_is_recomputed(train):
    def litter(output):
        cycle = [torch.empty(2**18)]
        cycle.append(cycle)

    free = faults.Cap()
    stock = train('toy', [free], **TOY)
    gc.disable()
    try:
        hooks = [
            HOOK,
            faults.Inject('head', {0, 1}, litter),
            faults.Cap(free.meter.peak + 1.5 * 2**20),
        ]
        run = train('toy', hooks, **TOY)
    finally:
        gc.enable()
    assert [event['action'] for event in run.events('oom')] == ['collect']
    assert_same(run.weights, stock.weights)


def test_room_is_made_for_foreach_adamw(train):
    def run(*hooks):
        optim = dict(optimizer=dict(type='AdamW', foreach=True))
        return train('retinanet', hooks, iters=3, batch=1, size=32, optim=optim)

    free = faults.Cap()
    stock = run(free)
    with pytest.raises(RuntimeError, match='out of memory') as raised:
        run(faults.Cap(free.meter.peak * 0.9))
    assert any('adam' in str(entry.path) for entry in raised.traceback)
    capped = run(HOOK, faults.Cap(free.meter.peak * 0.9))
    assert_same(capped.weights, stock.weights)
    assert_same(capped.optimizer_state, stock.optimizer_state)


def test_a_failure_inside_the_optimizer_is_neither_retried_nor_saved(train, tmp_path):
    steps = []

    def break_optimizer(runner):
        runner.optim_wrapper.optimizer.step = lambda: steps.append(
            faults.fail_allocation(steps.append(1))
        )

    with pytest.raises(TrainingStopped, match="in the optimizer's step") as raised:
        train('toy', [HOOK, Call(before_train=break_optimizer)], work_dir=tmp_path)
    assert re.search("can't allocate|CUDA out of memory", str(raised.value.__cause__))
    assert steps == [1] and not list(tmp_path.glob('*.pth'))


def test_the_assert_that_a_failed_allocation_raises_on_a_mig_slice_is_rescued(train):
    def fail(_):
        raise RuntimeError(MIG)

    run = train('toy', [EXACT, faults.Inject('head', {1}, fail, times=1)])
    assert 'batch-too-large' in run.events('oom')[0]['message']
    assert_same(run.weights, train('toy').weights)


def test_a_device_side_assert_reaches_the_user_unchanged(train):
    error = RuntimeError('CUDA error: device-side assert triggered\nCUBLAS_STATUS_ALLOC_FAILED')

    def fail(_):
        raise error

    with pytest.raises(RuntimeError) as raised:
        train('toy', [HOOK, faults.Inject('head', {1}, fail)])
    assert raised.value is error


@pytest.mark.parametrize(
    'arguments',
    [
        dict(memory_limit=6),
        dict(memory_limit='6'),
        dict(memory_limit=0.5),
        dict(memory_limit='lots'),
        dict(exact_only='no'),
    ],
)
def test_a_wrong_argument_fails_when_the_hook_is_built(arguments):
    with pytest.raises(ValueError, match=r'6GiB|True or False'):
        AutoBatchHook(**arguments)
