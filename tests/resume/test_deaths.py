"""Processes that really die, on one rank and on several."""

import functools
import os
import resource
import signal
from dataclasses import replace

import pytest
from mmengine.hooks import Hook

from tests.support import jobs
from tests.support.resumable import FIVE_HOOKS, RESUME, Kill, Net, Setup, events_in


@pytest.mark.process
@pytest.mark.parametrize(
    ('ranks', 'seed'), [pytest.param(1, 0, marks=pytest.mark.quick), (1, 1), (2, 2), (3, 3)]
)
def test_a_run_that_is_killed_at_random_ends_as_the_stock_run(tmp_path, ranks, seed):
    outcomes, expected, kills = jobs.killed_at_random(seed, ranks, tmp_path)
    assert kills and outcomes == expected


@pytest.mark.parametrize(
    ('ranks', 'ddp'),
    [(3, {}), (2, dict(broadcast_buffers=True, find_unused_parameters=True))],
    ids=['buckets', 'unused'],
)
def test_one_ranks_signal_saves_all_in_the_middle_of_a_window(tmp_path, launch, ranks, ddp):
    model = functools.partial(Net, has_rare_head='find_unused_parameters' in ddp)
    setup = Setup(epochs=2, accumulate=3, model=model, ddp=ddp)
    at = {1: {('step', 4): Kill()}}
    ended = launch(setup, tmp_path, FIVE_HOOKS, ranks, at, passes_on=False)
    assert ended.statuses == [128 + signal.SIGTERM] * ranks
    assert [events_in(tmp_path, 'signal', rank=r)[0]['iter'] for r in range(ranks)] == [4] * ranks
    resumed = launch(setup, tmp_path, FIVE_HOOKS, ranks, resume=True)
    assert resumed.outcomes == launch(setup, tmp_path / 'stock', ranks=ranks).outcomes
    assert all(resumed.outcomes)


def test_another_number_of_ranks_goes_on_after_the_same_samples(tmp_path, launch):
    setup = Setup(epochs=1, batches=4)
    launch(setup, tmp_path, [RESUME], 2, {0: {('step', 3): Kill()}})
    result = replace(setup, batches=8).train(tmp_path, [RESUME], resume=True)
    assert result.counts['step'] == 2
    assert 'there were 2 ranks' in events_in(tmp_path, 'resume/inexact')[0]['differences']


class MoveApart(Hook):
    def before_train_epoch(self, runner):
        runner.model.module.body[0].bias.data += runner.rank


def test_weights_that_differ_between_the_ranks_are_named(tmp_path, launch):
    hooks = functools.partial(list, [MoveApart()])
    setup = Setup(epochs=1, user_hooks=hooks, ddp=dict(find_unused_parameters=True))
    launch(setup, tmp_path, [RESUME], 2, {0: {('step', 3): Kill()}})
    launch(setup, tmp_path, [RESUME], 2, resume=True)
    [difference] = events_in(tmp_path, 'resume/inexact')[0]['differences']
    assert 'different body.0.bias' in difference


class Deadly(Net):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, index, mode, **arguments):
        if mode == 'loss' and 13 in index:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if not self.number:
                raise RuntimeError('CUDA error: an illegal memory access was encountered')
            os.kill(os.getpid(), self.number)
        return super().forward(index=index, mode=mode, **arguments)


@pytest.mark.parametrize(
    ('number', 'deaths'), [(signal.SIGSEGV, 2), (0, 2), (signal.SIGKILL, 3)], ids=str
)
def test_a_batch_that_kills_the_process_is_left_out_and_named(tmp_path, launch, number, deaths):
    setup = Setup(epochs=1, model=functools.partial(Deadly, number))
    starts = [launch(setup, tmp_path, [RESUME], resume=True) for _ in range(deaths + 1)]
    assert [bool(ended.results[0]) for ended in starts] == [False] * deaths + [True]
    [event] = events_in(tmp_path, 'process/leave_out')
    assert '13.jpg (sample 13)' in event['names']
    assert starts[-1].results[0].counts['step'] == 5 - event['iter'] + 1


def test_a_process_that_dies_after_as_many_steps_each_time_loses_no_batch(tmp_path, launch, stock):
    """So does one that leaks."""
    setup, at = Setup(epochs=1, batches=6), {0: {('step', 5): Kill(signal.SIGKILL)}}
    starts = [launch(setup, tmp_path, [RESUME], at=at, resume=True) for _ in range(3)]
    assert [ended.outcomes[0] for ended in starts] == [None, None, stock(setup)]
    assert [event['times'] for event in events_in(tmp_path, 'process')] == [1, 2]
