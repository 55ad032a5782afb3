"""Offloading, calls that run on the host, and plans that are predicted."""

import pytest
import torch
from torch import nn

from mmoom import Guard
from tests.support import card, faults
from tests.support.card import side
from tests.support.data import file_name
from tests.support.runs import EXACT, Call
from tests.support.small import events_in

pytestmark = [card.needs_cuda, pytest.mark.usefixtures('slow_copies')]

DETECTOR = dict(batch=8, size=side(768), iters=2)
TOY = dict(batch=8, size=side(256), changes=dict(depth=8), iters=2)
HOOK = dict(type='AutoBatchHook')


def test_a_quarter_of_the_memory_gives_the_same_weights_by_offloading(train):
    expected, peak = card.with_peak(lambda: train('rtmdet', **DETECTOR).weights)
    with card.of_size(0.27 * peak):
        run = train('rtmdet', [EXACT], **DETECTOR)
    event = run.events('oom', 'offload')[0]
    assert event['exact'] and 'offloaded to the host, which gives the same weights' in run.log
    card.assert_same_up_to_cudnn(run.weights, expected)


@pytest.mark.only_on('simulated', reason="cuDNN's workspaces flush a real card's cache too")
def test_with_a_fifth_of_the_memory_a_step_flushes_the_cache_once_at_most(train, monkeypatch):
    monkeypatch.setattr('tests.support.simulated_cuda.memory.unit', 2**20 // 32)
    stock, flushes = faults.Peaks(), []
    train('rtmdet', [stock], **DETECTOR)
    card.clear()
    counter = Call(after_train_iter=lambda _: flushes.append(card.flushes()))
    with card.of_size(stock.between + 0.2 * (stock.peak - stock.between)):
        run = train('rtmdet', [EXACT, counter], **dict(DETECTOR, iters=5))
    assert run.events('oom', 'offload')
    assert flushes[4] - flushes[1] <= 3  # the first two steps allocate what lasts


def test_a_full_host_leads_on_to_a_split(train, monkeypatch):
    _, peak = card.with_peak(lambda: train('toy', **TOY).weights)
    with card.of_size(0.22 * peak):
        assert train('toy', [HOOK], **TOY).events('oom')[0]['action'] == 'offload'
        card.clear()
        monkeypatch.setattr('mmoom.oom.rescues.offload.room_to_pin', lambda: 0)
        assert train('toy', [HOOK], **TOY).events('oom')[0]['action'] == 'split'


def test_an_offloading_plan_survives_a_resume(train, tmp_path):
    _, peak = card.with_peak(lambda: train('toy', **TOY).weights)
    hooks, settings = [HOOK, dict(type='CheckpointHook')], dict(TOY, work_dir=tmp_path / 'resumed')
    with card.of_size(0.22 * peak):
        train('toy', hooks, epochs=1, **settings)
        card.clear()
        run = train('toy', hooks, epochs=2, resume=True, **settings)
    assert [event.get('offloaded_batches') for event in run.events('oom')][-1] == 4


def test_the_plan_is_predicted_and_carried_over_to_a_larger_batch(train):
    _, peak = card.with_peak(lambda: train('toy', **TOY).weights)
    larger = dict(sizes=dict.fromkeys(range(16, 24), side(320)))
    before = card.failed_allocations()
    with card.of_size(0.6 * peak):
        run = train('toy', [EXACT], dataset=larger, **dict(TOY, iters=8))
    assert card.failed_allocations() - before <= 2 and run.events('oom', 'recompute')


@pytest.mark.parametrize('model', [pytest.param('retinanet', marks=pytest.mark.quick), 'rtmdet'])
def test_a_crowded_image_is_assigned_on_the_host_and_kept(train, model):
    settings = dict(DETECTOR, batch=4, dataset=dict(crowds={5: 600}))
    expected, _ = card.with_peak(lambda: train(model, **settings).weights)
    _, peak = card.with_peak(lambda: train(model, **dict(settings, dataset={})).weights)
    with card.of_size(1.3 * peak):
        run = train(model, [EXACT], **settings)
    [event] = run.events('oom', 'cpu')
    assert event['exact'] and 'Assigner.assign' in event['message']
    assert f'{file_name(5)} ({side(768)}x{side(768)}, 600 boxes)' in event['message']
    card.assert_same_up_to_cudnn(run.weights, expected)


def test_a_sample_that_is_left_out_names_the_module_and_the_toolboxs_remedy(train):
    def anywhere(runner):
        overlaps = runner.model.bbox_head.assigner.iou_calculator

        def too_much(boxes, priors):
            return faults.fail_allocation() if len(boxes) > 9 else overlaps(boxes, priors)

        runner.model.bbox_head.assigner.iou_calculator = too_much

    hooks = [HOOK, Call(before_train=anywhere)]
    run = train('retinanet', hooks, size=64, iters=2, dataset=dict(crowds={3: 10}))
    [event] = run.events('oom', 'skip')
    assert 'Memory ran out in bbox_head.assigner (MaxIoUAssigner)' in event['message']
    assert 'gpu_assign_thr=100' in event['message']


def match(scores, noise):
    if scores.is_cuda:
        faults.fail_allocation()
    return (scores + noise * torch.rand(()) if noise else scores).argmax(1)


@pytest.mark.parametrize('noise', [0, 1])
def test_any_function_without_gradients_moves_and_random_numbers_make_it_inexact(tmp_path, noise):
    model = nn.Linear(4, 4).cuda()

    def compute_loss(rows):
        scores = model(rows)
        return nn.functional.cross_entropy(scores, match(scores.detach(), noise))

    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), log_dir=tmp_path)
    guard.step(compute_loss, torch.randn(8, 4).cuda())
    assert [(e['action'], e['exact']) for e in events_in(tmp_path, 'oom')] == [('cpu', not noise)]


@pytest.mark.parametrize('crowded', [0, 1, 2])
def test_a_call_on_the_host_is_logged_anywhere_in_an_accumulation_window(train, crowded):
    def add_matcher(runner):
        def noisy(module, args, scores):
            if runner.iter % 3 == crowded:
                return scores + match(scores.detach(), noise=1)[:, None]

        runner.model.head.register_forward_hook(noisy)

    hooks = [HOOK, Call(before_train=add_matcher)]
    run = train('toy', hooks, iters=6, optim=dict(accumulative_counts=3))
    logged = [(event['iter'] - 1, event['exact']) for event in run.events('oom', 'cpu')]
    assert logged == [(crowded, False), (crowded + 3, False)]
