import gc
import random
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import BaseLoop

from mmoom import MemoryLeakHook, TrainingStopped
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.leaks.gauges import Gauges
from mmoom.memory.host_limits import Room
from mmoom.memory.process import heap_bytes
from tests.leaks import faults
from tests.leaks.faults import MIB, block
from tests.support import card, devices, zoo
from tests.support.runs import ALL_HOOKS, Call, assert_same

HOOK = dict(type='MemoryLeakHook')
QUIET = dict(default_hooks=dict(checkpoint=None, logger=dict(type='LoggerHook', interval=50)))
pytestmark = pytest.mark.skipif(heap_bytes() is None, reason='the sizes here need the heap gauge')


@pytest.fixture
def train(train):
    """Ends a run's workers: left to the garbage collector, each holds it up for five seconds."""
    runs = []
    yield lambda *args, **kwargs: runs.append(train(*args, **kwargs)) or runs[-1]
    for run in runs:
        for loop in vars(run.runner).values():
            if isinstance(loop, BaseLoop):
                loop.dataloader = loop.dataloader_iterator = None


def only_report(run):
    events = run.events('leak')
    if devices.name() == 'simulated':  # its tensors are in host memory too
        events = [event for event in events if event['gauge'] == 'device'] or events
    [event] = events
    assert event['message'] in run.log
    return event


@pytest.mark.parametrize('model', ['toy', 'retinanet'])
@pytest.mark.parametrize('leak', ['list', 'sum', 'cache'])
def test_half_a_mebibyte_an_iteration_is_traced_within_100(train, model, leak):
    part = 'model.backbone' if model == 'toy' else 'model.neck'
    cache = dict(dataset=dict(transforms=[faults.CachingTransform()]))
    hooks, arguments, holder, words = {
        'list': ([faults.list_on_a_module()], {}, f'{part}.feature_history', '(a list) grows'),
        'sum': ([faults.running_sum()], {}, f'{part}.total', '`.detach()` or `.item()`'),
        'cache': ([], cache, 'dataset.transforms[0].cache', '(a dict) grows'),
    }[leak]
    size = None if model == 'toy' else 32
    event = only_report(train(model, [HOOK, *hooks], iters=100, size=size, **QUIET, **arguments))
    assert (event['holder'], event['per']) == (holder, ['iteration'])
    assert words in event['message']
    # The sum's graph also keeps the activations that led to it.
    assert 0.4 * MIB < event['rate'] < (1.5 if leak == 'sum' else 0.65) * MIB


@pytest.mark.parametrize('model', [pytest.param('toy', marks=pytest.mark.quick), 'retinanet'])
def test_half_a_mebibyte_an_iteration_is_traced_to_the_workers_within_100(
    in_own_process, tmp_path, model
):
    """In a process of its own: a leak can hide in memory that workers inherit from other tests."""
    if model != 'toy':
        zoo.shipped_config('mmdet', '')
    script = (
        'from tests.leaks import faults; from tests.support import runs; import sys\n'
        f"runs.train({model!r}, [dict(type='MemoryLeakHook')], iters=100, workers=2,\n"
        f'    size={16 if model == "toy" else 32}, work_dir=sys.argv[1],\n'
        '    dataset=dict(transforms=[faults.CachingTransform()]))'
    )
    status, events = in_own_process(script, tmp_path)
    [event] = [event for event in events if event['kind'] == 'leak']
    assert (status, event['holder'], event['per']) == (0, None, ['iteration'])
    assert 'in the dataloader workers' in event['message']
    assert event['message'] in next(tmp_path.glob('*/*.log')).read_text()
    assert 0.4 * MIB < event['rate'] < 0.65 * MIB


@pytest.mark.slow
def test_a_leak_in_workers_is_not_hidden_by_what_loading_the_dataset_freed(
    in_own_process, tmp_path
):
    script = (
        'from tests.leaks import faults; from tests.support import runs; import sys, numpy\n'
        "run = runs.build('toy', [dict(type='MemoryLeakHook')], iters=100, workers=2,\n"
        '    dataset=dict(transforms=[faults.CachingTransform()]), work_dir=sys.argv[1])\n'
        'kept = [numpy.ones(60_000, numpy.uint8) for _ in range(1500)][::100]\n'
        'run.runner.train()'
    )
    status, events = in_own_process(script, tmp_path)
    assert (status, [e['cause'] for e in events if e['kind'] == 'leak']) == (0, ['workers'])


class Hoarder(Hook):
    def __init__(self, stage):
        self.kept = []
        setattr(self, stage, lambda *_, **__: self.kept.append(block(4)))


@pytest.mark.parametrize(
    ('stage', 'loop', 'per'),
    [
        ('after_train_epoch', dict(iters=30, epochs=6), 'epoch'),
        ('after_val_epoch', dict(iters=180, val_interval=30, val=dict(length=2)), 'validation'),
    ],
)
def test_a_leak_that_comes_with_an_occasion_is_put_down_to_it(train, stage, loop, per):
    event = only_report(train('toy', [HOOK, Hoarder(stage)], **loop, **QUIET))
    assert (event['holder'], event['per']) == ('Hoarder.kept', [per])
    assert f'MiB with each {per}' in event['message']


@pytest.mark.slow
def test_a_leak_that_comes_with_skipped_batches_is_put_down_to_them(train):
    def skip_now_and_then(runner):
        if runner.iter in (14, 31, 39, 70, 82, 105, 118):
            journal_of(runner).record('non_finite', 'skip', 'Skipped.')
            vars(runner.model).setdefault('bad_batches', []).append(block(4))

    hooks = [HOOK, Call(after_train_iter=skip_now_and_then)]
    event = only_report(train('toy', hooks, iters=130, **QUIET))
    assert (event['holder'], event['per']) == ('model.bad_batches', ['skipped batch'])


def test_garbage_cycles_are_reported_and_from_then_on_collected(train, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # as for cycles that live long enough to reach the oldest generation
    hooks = [HOOK, Call(after_train_iter=lambda _: faults.Cycle())]
    run = train('toy', hooks, iters=400, **QUIET)
    assert 'reference cycles (of Cycle objects)' in only_report(run)['message']
    heap = [event['heap'] for event in run.events('memory')]
    assert max(heap) - heap[20] < 90 * MIB


def test_batches_kept_from_workers_are_found_in_shared_memory(train):
    class Keeper(Hook):
        def __init__(self):
            self.kept = []

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            self.kept.append(data_batch.pop('extra')[0])
            self.kept[-1].sum()

    extra = dict(transforms=[lambda packed: dict(packed, extra=block())])
    event = only_report(
        train('toy', [HOOK, Keeper()], iters=100, batch=1, workers=1, dataset=extra, **QUIET)
    )
    assert (event['gauge'], event['holder']) == ('shared', 'Keeper.kept')


@pytest.mark.slow
@pytest.mark.parametrize(
    'queue',
    [lambda: faults.bounded_queue(150), lambda: faults.list_on_a_module(keep=64)],
    ids=['deque', 'list'],
)
def test_a_queue_that_fills_and_stops_is_no_alarm(train, queue):
    run = train('toy', [HOOK, queue()], iters=350, **QUIET)
    heap = [event['heap'] for event in run.events('memory')]
    assert heap[-1] - heap[10] > 20 * MIB
    assert run.events('leak') == []


@pytest.mark.slow
def test_a_leak_is_named_beside_a_bigger_queue_that_is_filling(train):
    cache = dict(transforms=[faults.CachingTransform(0.2)])
    run = train('toy', [HOOK, faults.bounded_queue(150)], iters=100, dataset=cache, **QUIET)
    event = only_report(run)
    assert event['holder'] == 'dataset.transforms[0].cache'
    assert event['rate'] == pytest.approx(0.4 * MIB, rel=0.1)


@pytest.mark.slow
def test_ema_accumulation_adam_and_validation_are_no_alarm(train):
    optim = dict(optimizer=dict(type='AdamW', lr=1e-3), accumulative_counts=4)
    hooks = [HOOK, dict(type='EMAHook')]
    run = train('toy', hooks, iters=25, epochs=8, optim=optim, val={'length': 16}, workers=2)
    assert len(run.events('memory')) == 200
    assert run.events('leak') == []


@pytest.mark.slow
def test_multi_scale_yolox_is_no_alarm(train):
    run = train('yolox', [HOOK], iters=35, epochs=3, val=dict(length=2), **QUIET)
    assert len(run.events('memory')) == 105
    assert run.events('leak') == []


def test_watching_and_searching_change_neither_weights_nor_random_state(train):
    def outcome(hooks):
        run = train('toy', [*hooks, faults.running_sum()], iters=95, **QUIET)
        return run, (torch.rand(1).item(), np.random.rand(), random.random())

    (watched, watched_draws), (stock, stock_draws) = outcome([HOOK]), outcome([])
    assert only_report(watched)['holder']
    assert_same(watched.weights, stock.weights)
    assert watched_draws == stock_draws


def test_a_leak_is_named_beside_the_other_hooks_while_they_skip_batches(train):
    bad = dict(faults={41: 'nan', 120: 'nan'})
    run = train('toy', [*ALL_HOOKS, faults.list_on_a_module()], iters=100, dataset=bad, **QUIET)
    assert len(run.events('non_finite', 'skip')) == 2
    event = only_report(run)
    assert (event['holder'], event['per']) == ('model.backbone.feature_history', ['iteration'])


def test_stop_on_leak_ends_the_run_with_the_holders_name(train):
    with pytest.raises(TrainingStopped, match=r'model\.backbone\.feature_history'):
        train('toy', [dict(HOOK, stop_on_leak=True), faults.list_on_a_module()], iters=100, **QUIET)


def test_a_failing_search_does_not_end_the_run(train):
    with mock.patch('mmoom.leaks.detector.measure_object_sizes', side_effect=MemoryError):
        run = train('toy', [HOOK, faults.list_on_a_module()], iters=70, **QUIET)
    assert run.runner.iter == 70
    assert run.log.count('could not look for a leak') == 1


def test_a_checkpoint_from_within_an_accumulation_window_is_saved_again_after_it(train, tmp_path):
    """The gradients that a window has gathered so far are in no checkpoint."""
    settings = dict(
        iters=100, changes=dict(dropout=0.0), optim=dict(accumulative_counts=4), **QUIET
    )
    with mock.patch.object(Gauges, 'room', return_value=Room(20 * MIB, 1000 * MIB, 'the host')):
        run = train('toy', [HOOK, faults.list_on_a_module(1)], work_dir=tmp_path / 'a', **settings)
    first, second = [event['iter'] - 1 for event in run.events('leak', 'checkpoint')]
    assert first % 4 and second == first - first % 4 + 4
    saved = torch.load(tmp_path / 'a' / 'low_memory.pth', weights_only=False)
    assert saved['meta']['iter'] == second
    assert_same(saved['state_dict'], train('toy', **{**settings, 'iters': second}).weights)


@card.needs_cuda
def test_the_forecast_for_a_device_ends_at_memory_limit(train):
    def leak(runner):
        vars(runner.model).setdefault('kept', []).append(torch.ones(2**16, device='cuda'))

    hooks = [HOOK, dict(type='AutoBatchHook', memory_limit='64MiB'), Call(after_train_iter=leak)]
    [report] = train('toy', hooks, iters=90, size=8, changes=dict(depth=1), **QUIET).events('leak')
    assert 'memory_limit' in report['message'] and 200 < report['runs_out_at'] <= 256


@pytest.mark.only_on('cpu', 'simulated', reason="CUDA's libraries map more than RLIMIT_DATA allows")
def test_a_capped_run_dies_near_the_forecast_and_resumes_from_its_checkpoint(
    in_own_process, train, tmp_path
):
    script = (
        'from tests.leaks import faults; from tests.support import runs; import sys, torch\n'
        'torch.set_num_threads(1)\n'
        "hooks = [dict(type='MemoryLeakHook'), faults.list_on_a_module(1), faults.cap_data(250)]\n"
        "runs.train('toy', hooks, iters=50, epochs=6, work_dir=sys.argv[1])"
    )
    folder = tmp_path / 'capped'
    status, events = in_own_process(script, folder)
    assert status != 0
    report, warning, saved = [event for event in events if event['kind'] == 'leak']
    assert report['runs_out_at'] == pytest.approx(events[-1]['iter'], rel=0.2)
    assert (warning['cause'], warning['holder']) == ('shortage', report['holder'])

    starts = []
    note = Call(before_train_iter=lambda runner: starts.append(runner.iter))
    train('toy', [note], iters=50, epochs=6, work_dir=folder, resume=True, **QUIET)
    assert starts == list(range((saved['iter'] - 1) // 50 * 50, 300))


def test_a_wrong_argument_names_the_fix():
    with pytest.raises(ValueError, match='must be True or False'):
        MemoryLeakHook(stop_on_leak='no')
