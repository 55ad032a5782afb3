import sys
from unittest import mock

import pytest
import torch

from mmoom.leaks.gauges import Gauges
from mmoom.memory.process import footprint, heap_bytes
from tests.leaks.faults import MIB, block

CPU = torch.device('cpu')
linux_only = pytest.mark.skipif(sys.platform != 'linux', reason='it reads /proc')


@linux_only
@pytest.mark.parametrize('gauge', ['heap', 'resident', 'shared'])
def test_a_gauge_rises_by_the_size_of_a_tensor(gauge):
    if gauge == 'heap' and heap_bytes() is None:
        pytest.skip('glibc is older than 2.33')
    gauges = Gauges(CPU)
    before = gauges.read()
    tensor = block(200).share_memory_() if gauge == 'shared' else block(200)
    rise = gauges.read(everything=True)[gauge] - before[gauge]
    assert rise == pytest.approx(tensor.numel(), rel=0.1)


def test_without_proc_the_resident_size_comes_from_psutil():
    with mock.patch('mmoom.memory.process.open', side_effect=FileNotFoundError, create=True):
        assert footprint().private > 50 * MIB


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in for torch's counters of a 1000-byte GPU. No GPU is involved."""
    allocated = dict(current=100, peak=400)
    stats = dict(allocated_bytes=dict(all=allocated), reserved_bytes=dict(all=dict(current=500)))
    # These two fail if torch drops the name.
    monkeypatch.setattr(torch.cuda, 'memory_stats_as_nested_dict', lambda _: stats)
    monkeypatch.setattr(torch.cuda, 'mem_get_info', lambda _: (300, 1000))
    monkeypatch.delattr(torch.cuda, 'get_per_process_memory_fraction', raising=False)
    return allocated


def test_torch_reads_the_same_counters(cuda, monkeypatch):
    monkeypatch.setattr(
        torch.cuda.memory,
        'memory_stats_as_nested_dict',
        lambda device: torch.cuda.memory_stats_as_nested_dict(device),
    )
    reading = Gauges(torch.device('cuda:1')).read()
    assert reading['device'] == torch.cuda.memory_allocated(1) == 100
    assert reading['device_reserved'] == torch.cuda.memory_reserved(1) == 500
    assert reading['device_peak'] == torch.cuda.max_memory_allocated(1) == 400
    assert reading['device_others'] == 200


def test_the_room_on_a_device_is_what_its_peak_leaves_even_after_a_reset(cuda):
    gauges = Gauges(torch.device('cuda:1'))
    gauges.note_device_peak()
    cuda['peak'] = 100
    gauges.read()
    assert gauges.room('device') == (400, 800, 'cuda:1')


def test_a_cap_on_the_process_takes_from_the_room(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, 'get_per_process_memory_fraction', lambda _: 0.5, raising=False)
    gauges = Gauges(torch.device('cuda:1'))
    gauges.read()
    assert gauges.room('device').free == 100
