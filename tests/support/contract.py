"""The contract, for any driver in tests/support/integrations. Each check runs on every rank."""

import importlib
import itertools

import pytest
import torch

from mmoom import TrainingStopped
from mmoom.events.file import read_events
from tests.support.faults import fail_allocation, to_nan
from tests.support.integrations.job import PHASES, Job, rank, world_size
from tests.support.runs import assert_same

_NUMBERS = itertools.count()


def train(folder, driver, **settings):
    job = Job(folder / f'run{next(_NUMBERS)}', **settings)
    weights = importlib.import_module(f'tests.support.integrations.{driver}').train(job)
    assert job.fired == len(job.at) * (rank() == world_size() - 1), 'the fault was not reached'
    return weights, job


def events(job):
    files = job.folder.glob(f'**/mmoom/events_rank{rank()}.jsonl')
    found = [event for file in files for event in read_events(file)]
    assert found, 'the run was not guarded'
    quiet = ('sample', 'start', 'end', 'summary', 'advise')
    return [one for one in found if one['action'] not in quiet]


def a_healthy_run_is_bit_identical(folder, driver):
    weights, job = train(folder, driver)
    assert_same(weights, train(folder, driver, is_guarded=False)[0])
    assert events(job) == []


def a_failed_allocation_in_each_phase_gives_the_same_weights(folder, driver):
    expected, _ = train(folder, driver, is_guarded=False)
    # The first step, the end of a window and the start of one.
    for phase, at in zip([*PHASES, 'backward', 'forward'], itertools.cycle([0, 3, 4])):
        weights, job = train(folder, driver, phase=phase, at=(at,), change=fail_allocation)
        assert_same(weights, expected)
        assert events(job)[0]['iter'] - 1 == at
        assert {(one['kind'], one['exact']) for one in events(job)} == {('oom', True)}


def a_nan_leaves_no_trace(folder, driver):
    for bad in [(0,), (3,), (4, 5)]:
        expected, _ = train(folder, driver, is_guarded=False, omit=bad)
        weights, job = train(folder, driver, nan=bad)
        assert_same(weights, expected)
        assert [(one['iter'] - 1, one['action']) for one in events(job)] == [
            (index, 'skip') for index in bad
        ]


def a_nan_in_backward_leaves_no_trace(folder, driver):
    expected, _ = train(folder, driver, is_guarded=False, omit=(3,))
    weights, _ = train(folder, driver, phase='backward', at=(3,), change=to_nan)
    assert_same(weights, expected)


def a_users_bug_arrives_unchanged(folder, driver):
    for phase in ('forward', 'backward'):
        bug = KeyError('a typo')

        def fail(_, bug=bug):
            raise bug

        with pytest.raises((KeyError, TrainingStopped), match='a typo') as raised:
            train(folder, driver, phase=phase, at=(3,), change=fail)
        assert (raised.value is bug) == (rank() == world_size() - 1)
        assert torch.is_grad_enabled()


CHECKS = [
    a_healthy_run_is_bit_identical,
    a_failed_allocation_in_each_phase_gives_the_same_weights,
    a_nan_leaves_no_trace,
    a_nan_in_backward_leaves_no_trace,
    a_users_bug_arrives_unchanged,
]
