"""Training under CUDA's caching allocator."""

import json
import os
import threading

import pytest
import torch

from mmoom import Guard
from tests.support import card, devices, faults
from tests.support.card import mib, side
from tests.support.runs import ALL_HOOKS, EXACT, Call, assert_same

pytestmark = card.needs_cuda

TOY = dict(batch=8, size=side(256), changes=dict(depth=8), iters=3)
DETECTOR = dict(batch=8, size=side(768), iters=3)


@pytest.mark.parametrize('model', ['toy', pytest.param('rtmdet', marks=pytest.mark.quick), 'yolox'])
@pytest.mark.parametrize('limited_by', ['card', 'memory_limit'])
def test_a_full_card_is_recomputed_to_the_same_weights(train, model, limited_by):
    settings = TOY if model == 'toy' else DETECTOR
    if model == 'yolox':
        settings = dict(settings, changes={'data_preprocessor.batch_augments': None})
    expected, peak = card.with_peak(lambda: train(model, **settings).weights)
    if limited_by == 'card':
        with card.of_size(0.6 * peak):
            run = train(model, [EXACT], **settings)
    else:
        run = train(model, [dict(EXACT, memory_limit=int(0.6 * peak))], **settings)
    assert 'CUDA out of memory' in run.events('oom', 'recompute')[0]['error']
    assert run.log.count('On a GPU, rounding can still differ') == 1
    assert torch.cuda.memory_reserved() <= 0.6 * peak
    card.assert_same_up_to_cudnn(run.weights, expected)


def test_memory_limit_binds_though_an_earlier_run_left_more_in_the_cache(train):
    expected = card.on_host(train('toy', **TOY).weights)
    limit, reserved = int(0.75 * torch.cuda.memory_reserved()), []
    note = Call(after_train_iter=lambda _: reserved.append(torch.cuda.memory_reserved()))
    run = train('toy', [dict(EXACT, memory_limit=limit), note], **TOY)
    assert run.events('oom', 'recompute') and max(reserved) <= limit
    card.assert_same_up_to_cudnn(run.weights, expected)


def test_memory_limit_binds_again_after_a_hook_has_filled_the_cache(train):
    _, peak = card.with_peak(lambda: train('toy', **TOY).weights)
    limit, reserved = int(0.75 * peak), []
    hooks = [
        dict(EXACT, memory_limit=limit),
        Call(before_train_iter=lambda _: torch.empty(peak, dtype=torch.uint8, device='cuda').shape),
        Call(after_train_iter=lambda _: reserved.append(torch.cuda.memory_reserved())),
    ]
    train('toy', hooks, **TOY)
    assert max(reserved) <= limit


def test_a_limit_that_a_live_tensor_keeps_from_binding_is_said_to(caplog):
    torch.empty(mib(400), dtype=torch.uint8, device='cuda')
    model = torch.nn.Linear(mib(10), 1).cuda()  # its weights land in that segment
    Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), memory_limit=mib(200))
    assert 'more than memory_limit' in caplog.text


def test_the_users_own_fraction_is_kept(train):
    if not hasattr(torch.cuda, 'get_per_process_memory_fraction'):
        pytest.skip("this torch can't tell the fraction")
    torch.cuda.set_per_process_memory_fraction(0.5)
    try:
        train('toy', [dict(EXACT, memory_limit='1GiB')], iters=1)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_limit_works_where_torch_gives_a_fraction_above_one(train, monkeypatch):
    """Under cudaMallocAsync, no limit is the largest 64-bit number, which the setter refuses."""
    share = (2**64 - 1) / torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(torch.cuda, 'get_per_process_memory_fraction', lambda _: share, False)
    assert_same(train('toy', [dict(EXACT, memory_limit='1GiB')]).weights, train('toy').weights)


def test_a_healthy_step_and_a_skip_leave_the_cache_alone(train, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, 'empty_cache', lambda: calls.append(1))
    run = train('toy', ALL_HOOKS, dataset=dict(faults={2: 'nan'}))
    assert run.events('non_finite', 'skip') and not calls


@pytest.mark.only_on('simulated', reason='it tells the simulated driver when to allocate')
@pytest.mark.parametrize(
    ('kernel', 'in_backward', 'error'),
    [
        ('mm', True, 'CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`'),
        ('addmm', False, 'CUDA error: out of memory'),
    ],
)
def test_a_library_that_allocates_outside_the_cache_finds_room(
    train, monkeypatch, kernel, in_backward, error
):
    from tests.support.simulated_cuda import memory, state

    def allocate_on_first_use(name):
        is_backward = threading.current_thread() is not threading.main_thread()
        # The profile's two samples leave room, so it must not be the first use.
        is_full_batch = memory.allocated > 0.2 * peak
        if (name, is_backward) == (kernel, in_backward) and is_full_batch and not memory.outside:
            memory.driver_allocate(peak // 10, error)

    expected, peak = card.with_peak(lambda: train('toy', **TOY).weights)
    monkeypatch.setattr(state, 'before_kernel', allocate_on_first_use)
    with card.of_size(0.7 * peak):
        run = train('toy', [EXACT], **TOY)
        assert memory.outside
    assert_same(run.weights, expected)


FILLED_CARD = """
import json, os, sys, torch
from tests.support import runs

room = json.loads(os.environ['ROOM'])
if room:
    neighbour = torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device='cuda')
hooks = [dict(type='AutoBatchHook', exact_only=True)]
run = runs.train('toy', hooks, work_dir=sys.argv[1], batch=8, size=256, changes=dict(depth=48))
torch.save((run.weights, torch.cuda.memory_reserved()), f'{sys.argv[1]}/result.pth')
"""


@pytest.mark.only_on('cuda', reason='it needs the real cuBLAS and cuDNN')
@pytest.mark.whole_card
def test_a_new_process_trains_on_a_card_that_is_really_full(in_own_process, tmp_path, monkeypatch):
    def train(name, room):
        monkeypatch.setitem(os.environ, 'ROOM', json.dumps(room))
        status, events = in_own_process(FILLED_CARD, tmp_path / name)
        assert status == 0
        return events, *torch.load(tmp_path / name / 'result.pth', map_location='cpu')

    _, expected, peak = train('free', None)
    events, weights, _ = train('full', int(0.7 * peak))
    assert any(event['action'] == 'recompute' for event in events)
    card.assert_same_up_to_cudnn(weights, expected)


def test_the_advice_names_a_batch_that_fits_and_is_not_far_off(train):
    settings = dict(TOY, batch=4)
    _, peak = card.with_peak(lambda: train('toy', **settings).weights)
    hook = dict(EXACT, memory_limit=5 * peak)
    largest = train('toy', [hook], **settings).events('headroom')[0]['largest_batch']
    for batch, fits in ((largest, True), (int(1.3 * largest), False)):
        card.clear()
        assert fits != bool(train('toy', [hook], **dict(TOY, batch=batch, iters=2)).events('oom'))


def test_tensors_that_pile_up_on_the_gpu_are_named(train):
    def keep(runner):
        block = torch.ones(2**20, dtype=torch.uint8, device=devices.device())
        vars(runner.model.head).setdefault('history', []).append(block)

    run = train('toy', [*ALL_HOOKS, Call(after_train_iter=keep)], iters=100)
    [event] = [event for event in run.events('leak') if event['gauge'] == 'device']
    assert event['holder'] == 'model.head.history' and 'on cuda:0' in event['message']
    assert event['rate'] == pytest.approx(2**20, rel=0.05)


def test_a_failed_attempt_leaves_nothing_on_the_device(train):
    allocated = []
    note = Call(after_train_iter=lambda _: allocated.append(torch.cuda.memory_allocated()))
    hooks = [
        faults.Inject('backbone.1.0', {2}, faults.fail_allocation, backward=True, times=1),
        faults.Inject('backbone.1.0', {4}, faults.to_nan, backward=True),
    ]
    run = train('toy', [*ALL_HOOKS, *hooks, note], iters=7, size=side(256))
    assert run.events('oom') and run.events('non_finite')
    assert max(allocated[2:]) - allocated[1] < 2**14
