"""The policy, without a Runner. Ranks are threads that meet where processes would."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mmoom import TrainingStopped
from mmoom.distributed.peers import Peers
from mmoom.events.file import read_events
from mmoom.events.journal import Journal
from mmoom.leaks.watch import LeakWatch
from tests.leaks.stand_ins import GIB, MIB, ScriptedGauges


class ThreadPeers(Peers):
    def __init__(self, rank, table, barrier):
        self.rank, self.size, self.table, self.barrier = rank, len(table), table, barrier
        self.calls = []

    def exchange(self, call, item):
        self.calls.append(call)
        self.table[self.rank] = call, item
        self.barrier.wait(30)
        calls, items = zip(*self.table)
        self.barrier.wait(30)
        assert set(calls) == {call}
        return list(items)

    def highest(self, *values):
        return tuple(map(max, zip(*self.exchange('highest', values))))

    def gather(self, item):
        return self.exchange('gather', item)


@pytest.fixture
def job(tmp_path):
    def run(all_gauges, length, **options):
        table, barrier = [None] * len(all_gauges), threading.Barrier(len(all_gauges))
        ranks = [rank_of(*pair, table, barrier, options) for pair in enumerate(all_gauges)]
        with ThreadPoolExecutor(len(ranks)) as pool:
            list(pool.map(lambda rank: loop(rank, length), ranks))
        return ranks

    def rank_of(number, gauges, table, barrier, options):
        rank = SimpleNamespace(gauges=gauges, log=[], saves=[], stopped=None)
        logger = mock.Mock(logging.Logger, log=lambda _, line: rank.log.append(line))
        rank.journal = Journal(logger, tmp_path, number)
        rank.peers = ThreadPeers(number, table, barrier)
        events = tmp_path / f'events_rank{number}.jsonl'
        rank.events = lambda: [event for event in read_events(events) if event['kind'] == 'leak']
        options = {'save_checkpoint': lambda: rank.saves.append(gauges.iteration), **options}
        with mock.patch('mmoom.leaks.watch.Gauges', return_value=gauges):
            rank.watch = LeakWatch(rank.journal, rank.peers, torch.device('cpu'), dict, **options)
        return rank

    def loop(rank, length):
        try:
            for i in range(1, length + 1):
                rank.gauges.iteration = rank.journal.iteration = i
                rank.watch.before_step()
        except TrainingStopped as error:
            rank.stopped = i, str(error)

    return run


def healthy():
    return ScriptedGauges(workers=lambda _: GIB)


def leaking(capacity=64 * GIB):
    return ScriptedGauges(capacity, workers=lambda i: i * MIB)


def test_healthy_ranks_only_vote_and_only_every_tenth_step(job):
    ranks = job([healthy(), healthy()], 100)
    assert [(rank.peers.calls, rank.log) for rank in ranks] == [(['highest'] * 10, [])] * 2


def test_rank_0_logs_the_ranks_that_leak_and_each_writes_its_own_event(job):
    ranks = job([healthy(), leaking(), leaking()], 200)
    [line] = ranks[0].log
    assert line.startswith('mmoom: rank 1: Memory use grows by 1.0 MiB')
    assert line.endswith('Also on rank 2. [leak/report/workers]')
    assert [[event['ranks'] for event in rank.events()] for rank in ranks] == [[], [[1]], [[2]]]


def test_all_ranks_stop_together(job):
    ranks = job([healthy(), leaking()], 200, stop_on_leak=True)
    assert ranks[0].stopped == ranks[1].stopped
    assert ranks[0].stopped[0] == 90
    assert 'rank 1' in ranks[0].stopped[1]


def test_all_ranks_save_once_together_while_the_checkpoint_still_fits(job):
    ranks = job(
        [healthy(), leaking(500 * MIB), leaking(520 * MIB)], 499, checkpoint_bytes=200 * MIB
    )
    [iteration] = ranks[0].saves
    assert 200 < iteration < 300
    assert [rank.saves for rank in ranks] == [[iteration]] * 3
    assert 'rank 1: Host memory runs out near iteration 500' in ''.join(ranks[0].log)


def test_nothing_is_saved_if_the_run_ends_first(job):
    [rank] = job([leaking(500 * MIB)], 490, last_iteration=490)
    assert rank.saves == []
    assert 'after this run ends' in rank.log[0]


def test_a_run_that_is_close_to_its_limit_but_level_is_left_alone(job):
    [rank] = job([ScriptedGauges(GIB + MIB, workers=lambda _: GIB)], 200)
    assert (rank.saves, rank.log) == ([], [])


def test_a_failed_save_is_said_and_training_goes_on(job):
    full_disk = mock.Mock(side_effect=OSError('No space left'))
    [rank] = job([leaking(200 * MIB)], 199, save_checkpoint=full_disk)
    assert (rank.stopped, full_disk.call_count) == (None, 1)
    assert 'could not save a checkpoint' in rank.log[-1]
    assert 'checkpoint' not in [event['action'] for event in rank.events()]


def test_a_rank_whose_gauges_fail_still_meets_the_others(job):
    ranks = job([ScriptedGauges(workers=lambda i: 1 / (i < 5)), leaking()], 100)
    assert ranks[0].peers.calls == ranks[1].peers.calls
    assert ['could not read' in line for line in ranks[0].log] == [True, False]
