import sys
from unittest import mock

import pytest

from mmoom.memory.budget import Budget
from mmoom.memory.host_limits import HostLimits, Room
from mmoom.memory.process import Footprint, footprint

MIB = 2**20


def machine(root, membership, files):
    files = {f'sys/fs/cgroup/{name}': text for name, text in files.items()}
    for name, text in {'proc/self/cgroup': membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'{text}\n')
    return HostLimits(root)


def test_a_parent_cgroups_limit_counts_and_file_cache_does_not(tmp_path):
    files = {
        'job/step/memory.max': 'max',
        'job/memory.max': 100 * MIB,
        'job/memory.current': 99 * MIB,
        'job/memory.stat': f'anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}',
    }
    room = machine(tmp_path, '0::/job/step', files).tightest(Footprint(0))
    assert room == (31 * MIB, 100 * MIB, "the cgroup's limit")


def test_a_version_1_container_finds_its_limit_at_the_top(tmp_path):
    files = {
        'memory/memory.limit_in_bytes': 100 * MIB,
        'memory/memory.usage_in_bytes': 90 * MIB,
        'memory/memory.stat': f'inactive_file 0\ntotal_inactive_file {20 * MIB}',
    }
    limits = machine(tmp_path, '5:cpu:/\n4:memory:/docker/abc', files)
    assert limits.tightest(Footprint(0)).free == 30 * MIB


@pytest.mark.parametrize('limit', ['max', 2**63 - 4096, 'unreadable'])
def test_without_a_usable_cgroup_limit_the_machine_is_the_limit(tmp_path, limit):
    room = machine(tmp_path, '0::/', {'memory.max': limit}).tightest(Footprint(0))
    assert room.limit == "the machine's memory"


@pytest.mark.skipif(sys.platform != 'linux', reason='only Linux enforces it')
def test_a_resource_limit_is_set_against_what_it_counts(tmp_path):
    with mock.patch('resource.getrlimit', return_value=(100 * MIB, -1)):
        room = HostLimits(tmp_path).tightest(Footprint(0, data=40 * MIB, address_space=70 * MIB))
    assert room == (30 * MIB, 100 * MIB, 'RLIMIT_AS')


def test_the_headroom_on_a_cpu_counts_the_cgroups_limit(monkeypatch):
    monkeypatch.setattr(HostLimits, 'tightest', lambda *_: Room(MIB, 2**40, "the cgroup's limit"))
    assert Budget().capacity() == pytest.approx(footprint().resident + MIB, abs=4 * MIB)
