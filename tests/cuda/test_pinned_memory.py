"""Whoever pins memory, and for whatever sizes, the host keeps a quarter of what was free."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from mmoom.memory import host_copies, host_limits
from mmoom.memory.host_copies import copy_to_host
from mmoom.oom.rescues.chunks import is_separable
from mmoom.oom.rescues.offload import Offloader
from tests.support.runs import assert_same

pytestmark = [
    pytest.mark.only_on('simulated', reason="it reads the host allocator's books"),
    pytest.mark.usefixtures('slow_copies'),
]

HOST = 3 * 2**20
WIDTH = 32


def set_free_memory(monkeypatch, free):
    monkeypatch.setattr(
        psutil, 'virtual_memory', lambda: SimpleNamespace(total=HOST, available=max(0, free()))
    )


@pytest.fixture
def pinned(monkeypatch):
    """The host allocator of a new process, on a host with `HOST` bytes free."""
    from tests.support.simulated_cuda import transfers

    allocator = transfers.HostAllocator()
    monkeypatch.setattr(transfers, 'host_allocator', allocator)
    monkeypatch.setattr(host_copies, '_pinned', host_copies._PinnedBlocks())
    set_free_memory(monkeypatch, lambda: HOST - allocator.total)
    return allocator


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(11))).cuda()


def offload(offloader, model, rows):
    with offloader.applied(0):
        model(torch.ones(rows, WIDTH).cuda()).sum().backward()
    return offloader.moved


def test_one_pool_serves_batches_of_every_size(pinned):
    model = layers()
    offloader = Offloader(model)
    for rows in (1100, 1024, 300, 513, 70, 1100):
        assert offload(offloader, model, rows) >= 10 * rows * WIDTH * 4
        assert pinned.total < 11 * 1100 * WIDTH * 4


@pytest.mark.parametrize('ranks', [1, 4])
def test_growing_batches_stop_at_this_ranks_share(pinned, monkeypatch, ranks):
    monkeypatch.setenv('LOCAL_WORLD_SIZE', str(ranks))
    set_free_memory(monkeypatch, lambda: HOST - ranks * pinned.total)  # the others pin as much
    model = layers()
    offloader = Offloader(model)
    for rows in (200, 600, 1100, 2100, 2100, 2100):
        assert offload(offloader, model, rows)
    assert 0.4 * HOST < ranks * pinned.total <= 0.75 * HOST


def test_a_cgroups_limit_counts(pinned, monkeypatch, tmp_path):
    limit, group, read_limits = HOST // 4, tmp_path / 'sys/fs/cgroup', host_limits.HostLimits
    for folder in (group, tmp_path / 'proc/self'):
        folder.mkdir(parents=True)
    (tmp_path / 'proc/self/cgroup').write_text('0::/')
    (group / 'memory.max').write_text(str(limit))
    (group / 'memory.stat').touch()

    def limits():
        (group / 'memory.current').write_text(str(pinned.total))
        return read_limits(tmp_path)

    monkeypatch.setattr(host_limits, 'HostLimits', limits)
    model = layers()
    assert offload(Offloader(model), model, 1024)
    assert pinned.total <= 0.75 * limit


def test_other_copies_go_to_ordinary_memory_when_the_room_is_used_up(pinned):
    model = layers()
    offloader = Offloader(model)
    offload(offloader, model, 1024)
    kinds = []
    for size in (2**15 + 1, 2**16 + 1, 2**17 + 1, 2**18 + 1, 2**15 + 1):
        values = torch.rand(size, device='cuda')
        copy = copy_to_host(values)
        assert torch.equal(values.cpu(), copy)
        kinds.append(copy.is_pinned())
    assert kinds == [True, True, False, False, True]
    assert pinned.total <= 0.75 * HOST


def test_a_driver_that_refuses_to_pin_costs_only_time(pinned, monkeypatch):
    def to(tensor, *args, non_blocking=False, move=torch.Tensor.to):
        if non_blocking:
            raise RuntimeError('CUDA error: out of memory')
        return move(tensor, *args)

    model, stock = layers(), layers()
    monkeypatch.setattr(torch.Tensor, 'to', to)
    assert offload(Offloader(model), model, 256)
    stock(torch.ones(256, WIDTH).cuda()).sum().backward()
    assert_same(*({name: p.grad for name, p in one.named_parameters()} for one in (model, stock)))


def test_the_test_of_a_block_for_chunks_pins_nothing(pinned):
    model = layers()
    assert is_separable(model, model, (torch.rand(4, 64, WIDTH).cuda(),), {})
    assert not pinned.total
