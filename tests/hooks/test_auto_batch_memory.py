"""What worked is remembered by the batch's size, and forgotten when memory comes back."""

import pytest
import torch

from tests.support import card, faults, gans, small
from tests.support.runs import Call, assert_same

HOOK = dict(type='AutoBatchHook')
TOY = dict(batch=4, size=32)


class Passes(Call):
    """How often the first block runs in each iteration: 1 is the stock step."""

    def __init__(self):
        self.counts = []

        def count(*_):
            self.counts[-1] += 1

        super().__init__(
            before_train=lambda r: r.model.backbone[0][0].register_forward_pre_hook(count),
            before_train_iter=lambda _: self.counts.append(0),
        )


def stock_peak(train, **settings):
    free = faults.Cap()
    train('toy', [free], iters=2, **settings)
    return free.meter.peak


def test_one_large_batch_does_not_slow_the_later_ones(train):
    passes, cap = Passes(), faults.Cap(stock_peak(train, **TOY) * 1.5)
    run = train('toy', [HOOK, passes, cap], iters=6, dataset=dict(sizes={5: 48, 17: 48}), **TOY)
    assert [event['iter'] for event in run.events('oom', 'recompute')] == [2]
    assert passes.counts[2:] == [1, 1, 2, 1]


def test_one_crowded_image_does_not_slow_the_later_ones(train):
    def assigner(runner):
        def allocate(module, args, output):
            crowd = max(len(sample.gt_instances) for sample in batch[0]['data_samples'])
            torch.empty(crowd * 1000, dtype=torch.uint8)

        runner.model.head.register_forward_hook(allocate)

    class Note(Call):
        def before_train_iter(self, runner, batch_idx, data_batch):
            batch[:] = [data_batch]

    batch, passes, cap = [], Passes(), faults.Cap(stock_peak(train, **TOY) * 1.05)
    hooks = [HOOK, Note(), Call(before_train=assigner), passes, cap]
    run = train('toy', hooks, dataset=dict(crowds={5: 600}), **TOY)
    assert '600 boxes' in run.events('oom', 'recompute')[0]['message']
    assert passes.counts[2:] == [1, 1]


def test_a_hopeless_plan_is_tried_ever_more_rarely(train):
    passes, cap = Passes(), faults.Cap(stock_peak(train, **TOY) * 0.6)
    run = train(
        'toy',
        [HOOK, passes, cap],
        iters=32,
        dataset=dict(crowds=dict.fromkeys(range(128), 1)),
        **TOY,
    )
    assert [index for index, count in enumerate(passes.counts) if count > 2] == [0, 4, 12, 28]
    assert len(run.events('oom', 'recompute')) == 1


def test_the_stock_step_returns_when_memory_does(train):
    passes, cap = Passes(), faults.Cap(stock_peak(train, **TOY) * 0.6)

    def neighbour_exits(runner):
        if runner.iter == 2:
            cap.meter.limit = float('inf')

    run = train(
        'toy', [HOOK, passes, Call(before_train_iter=neighbour_exits), cap], iters=14, **TOY
    )
    assert run.events('oom', 'relax')[0]['plan'] == dict(recompute={}, parts=1, early=False)
    assert passes.counts[-4:] == [1] * 4
    assert_same(run.weights, train('toy', iters=14, **TOY).weights)


def test_plans_survive_a_resume(train, tmp_path):
    limit = stock_peak(train, **TOY) * 0.6
    hooks = [HOOK, dict(type='CheckpointHook')]
    train('toy', [*hooks, faults.Cap(limit)], epochs=1, iters=1, work_dir=tmp_path, **TOY)
    passes = Passes()
    checkpoint = dict(resume=True, load_from=str(tmp_path / 'epoch_1.pth'))
    train('toy', [*hooks, passes, faults.Cap(limit)], epochs=2, iters=1, **checkpoint, **TOY)
    assert passes.counts == [2]


@card.sized_for_the_cpu
def test_the_advice_names_a_batch_that_fits_and_is_not_far_off(train):
    hook = dict(HOOK, memory_limit=stock_peak(train, **TOY) * 5)
    (advice,) = train('toy', [hook], **TOY).events('headroom')
    largest = advice['largest_batch']
    assert not train('toy', [hook], iters=2, batch=largest, size=32).events('oom')
    assert train('toy', [hook], iters=2, batch=int(largest * 1.3), size=32).events('oom')


@pytest.mark.parametrize('kind', ['a config', 'no config', 'several optimizers', 'Guard'])
def test_the_advice_suggests_fit_only_where_that_works(train, tmp_path, kind):
    config = dict(cfg=dict(model=dict(type='Toy')))
    if kind == 'Guard':
        model = small.network()
        guard = small.guard_for(model, log_dir=tmp_path)
        for _ in range(3):
            guard.step(lambda rows: model(rows).mean(), torch.ones(2, 16))
        (advice,) = small.events_in(tmp_path, 'headroom')
    elif kind == 'several optimizers':
        (advice,) = train(gans.gan(), [HOOK], optim=gans.optim(), **config).events('headroom')
    else:
        (advice,) = train('toy', [HOOK], **({} if kind == 'no config' else config)).events(
            'headroom'
        )
    assert ('mmoom fit' in advice['message']) == (kind == 'a config')
