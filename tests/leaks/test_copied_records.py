"""Workers that copy the dataset's Python objects as they read them."""

import multiprocessing
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mmoom.leaks import copied_records
from tests.leaks.stand_ins import GIB, MIB, ScriptedGauges


def records():
    return [dict(mask=str(number).ljust(10_000)) for number in range(4000)]


def findings_of(monkeypatch, copied, data_list, lifetime=1000):
    """Of four workers, each of which has `copied(iterations)` bytes."""
    gauges = ScriptedGauges(workers=lambda _: GIB)
    watch = copied_records.CopiedRecords(
        gauges, lambda: dict(dataset=SimpleNamespace(data_list=data_list))
    )
    found, ages = [], []
    monkeypatch.setattr(copied_records, 'shared_bytes', lambda _: GIB - int(copied(ages[-1])))
    for iteration in range(0, 1000, 10):
        generation, age = divmod(iteration, lifetime)
        ages.append(age)
        gauges.workers.pids = {4 * generation + worker for worker in range(4)}
        found += watch.review()
    return found


@pytest.mark.parametrize('lifetime', [1000, 200], ids=['persistent', 'new each epoch'])
@pytest.mark.parametrize(
    'share', [lambda i: min(1, i / 200), lambda i: 1 - 0.98**i], ids=['in order', 'shuffled']
)
def test_the_records_are_named_once(monkeypatch, share, lifetime):
    (finding,) = findings_of(monkeypatch, lambda i: share(i) * 40 * MIB, records(), lifetime)
    assert (finding.cause, finding.holder) == ('copies', 'dataset.data_list')
    assert 'serialize_data=True' in finding.describe(None)


def test_one_garbage_collection_is_no_alarm(monkeypatch):
    assert not findings_of(monkeypatch, lambda i: (i > 100) * 200 * MIB + i * 1000, records())


def test_serialized_records_are_not_blamed_for_other_copies(monkeypatch):
    assert not findings_of(monkeypatch, lambda i: i * MIB / 2, np.ones(40 * MIB, np.uint8))


@pytest.mark.skipif(sys.platform != 'linux', reason='it reads /proc')
def test_a_forked_reader_loses_the_pages_that_it_reads():
    def read(connection):
        before = copied_records.shared_bytes('self')
        assert all(len(one) for one in texts)
        connection.send(before - copied_records.shared_bytes('self'))

    texts = [str(number).ljust(1000) for number in range(20_000)]
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context('fork').Process(target=read, args=[theirs])
    worker.start()
    worker.join()
    assert ours.poll() and ours.recv() > 15 * MIB
