from unittest import mock

import numpy as np
import pytest
import torch

from mmoom.memory.host_limits import HostLimits, Room
from tests.support import card, faults
from tests.support.data import file_name
from tests.support.runs import ALL_HOOKS, Call, build

MIB = 2**20
CACHE = []


def in_the_metric(runner):
    return vars(runner.val_evaluator.metrics[0]).setdefault('masks', [])


def in_the_model(runner):
    return vars(runner.model).setdefault('features', [])


def validate(folder, place, room, taken_by_others=0):
    """Each of 60 batches keeps 1 MiB in `place`. The host has `room` MiB at the start."""
    kept = []

    def keep(runner):
        kept.append(None)
        if place:
            place(runner).append(np.ones(MIB, 'uint8'))

    def tightest(*_):
        used = len(kept) * (bool(place) + taken_by_others)
        return Room((room - used) * MIB, room * MIB, 'the limit')

    hooks = [Call('HIGH', after_val_iter=keep), *ALL_HOOKS]
    run = build('toy', hooks, work_dir=folder, val=dict(length=60, batch=1))
    with mock.patch.object(HostLimits, 'tightest', tightest):
        run.runner.val()
    CACHE.clear()
    return run.events('leak')


@pytest.mark.parametrize(
    ('place', 'holder'),
    [
        (in_the_metric, 'val_evaluator.metrics[0].masks'),
        (in_the_model, 'model.features'),
        (lambda _: CACHE, 'test_results.CACHE'),
    ],
)
def test_results_that_pile_up_are_named_long_before_memory_runs_out(tmp_path, place, holder):
    (event,) = validate(tmp_path, place, room=50)
    assert event['holder'].endswith(holder) and event['phase'] == 'val' and event['iter'] < 20
    assert event['rate'] == pytest.approx(MIB, rel=0.05)
    assert 'Memory runs out near batch' in event['message']


def test_results_that_fit_raise_no_alarm(tmp_path):
    assert not validate(tmp_path, in_the_metric, room=500)


@pytest.mark.slow
def test_memory_that_another_process_takes_is_not_blamed_on_results(tmp_path):
    assert not validate(tmp_path, None, room=70, taken_by_others=1)


@card.needs_cuda
def test_results_that_fill_the_gpu_are_named_and_no_image_is_blamed(tmp_path):
    def keep(runner):
        in_the_metric(runner).append(torch.ones(10 * MIB, dtype=torch.uint8, device='cuda'))

    def fail_when_full(runner):
        if len(in_the_metric(runner)) == 14:
            runner.model.head.register_forward_hook(
                lambda *io: faults.fail_allocation() if io[2].is_cuda else None
            )

    hooks = [Call('HIGH', after_val_iter=keep, before_val_iter=fail_when_full), *ALL_HOOKS]
    run = build('toy', hooks, work_dir=tmp_path, val=dict(length=16, batch=1))
    with card.of_size(torch.cuda.memory_reserved() + 190 * MIB):
        run.runner.val()
    (event,) = run.events('leak')
    assert (event['gauge'], event['holder']) == ('device', 'val_evaluator.metrics[0].masks')
    on_cpu = run.events('oom', 'cpu')[0]
    assert 'memory has filled up' in on_cpu['message'] and not on_cpu['samples']
    assert file_name(14) not in run.log


@pytest.mark.parametrize(('kept', 'is_reported'), [(32, True), (6, False)])
@pytest.mark.only_on('cpu', reason="on a GPU the limit is the allocator's")
def test_results_are_named_if_they_leave_no_room_under_memory_limit(tmp_path, kept, is_reported):
    """Of 2 MiB, a batch needs 1 for a moment, and keeps some KiB."""

    def predict(model, inputs, outputs):
        torch.ones(MIB, dtype=torch.uint8)
        in_the_metric(run.runner).append(torch.ones(kept * 1024, dtype=torch.uint8))

    hooks = [dict(type='GuardHook', memory_limit='2MiB')]
    run = build('toy', hooks, work_dir=tmp_path, val=dict(length=40, batch=1))
    run.model.head.register_forward_hook(predict)
    run.runner.val()
    assert bool(run.events('oom', 'cpu')) == is_reported
    holders = [event['holder'] for event in run.events('leak')]
    assert holders == ['val_evaluator.metrics[0].masks'] * is_reported
    for event in run.events('leak'):
        assert event['iter'] < 10 and 'under memory_limit' in event['message']
