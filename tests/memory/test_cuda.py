import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mmoom.memory.cuda import read_gpus
from mmoom.oom.explain import explain_out_of_memory

GIB = 2**30


def stand_in_gpus(monkeypatch, *readings):
    """Each reading is (free, reserved) in GiB on a 16 GiB card. Free None fails as CUDA does."""
    asked = []

    def mem_get_info(index):
        asked.append(index)
        if readings[index][0] is None:
            raise RuntimeError('CUDA error: out of memory')
        return int(readings[index][0] * GIB), 16 * GIB

    def stats(index):
        reserved = int(readings[index][1] * GIB)
        allocated = dict(current=reserved // 2, peak=reserved)
        return dict(
            allocated_bytes=dict(all=allocated), reserved_bytes=dict(all=dict(current=reserved))
        )

    for name, function in dict(
        is_initialized=lambda: True,
        device_count=lambda: len(readings),
        mem_get_info=mem_get_info,
        get_device_properties=lambda index: SimpleNamespace(),  # as on a torch with no UUIDs
        memory_stats_as_nested_dict=stats,
    ).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setitem(sys.modules, 'pynvml', None)
    monkeypatch.delenv('CUDA_VISIBLE_DEVICES', raising=False)
    return asked


def stand_in_nvml(monkeypatch, processes):
    """`processes` maps NVML's index or UUID to {pid: bytes}."""

    def running(handle):
        return [SimpleNamespace(pid=p, usedGpuMemory=use) for p, use in processes[handle].items()]

    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetHandleByUUID=bytes.decode,
        nvmlDeviceGetComputeRunningProcesses=running,
    )
    monkeypatch.setitem(sys.modules, 'pynvml', nvml)


def data_parallel(model, device_ids):
    wrapper = nn.DataParallel.__new__(nn.DataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = model, device_ids
    return wrapper


def assert_holds(model, optimizer, sizes):
    line = 'Weights take {} bytes, gradients {} bytes and optimizer state {} bytes.'
    assert line.format(*sizes) in explain_out_of_memory('', model, optimizer, {})


def test_weights_gradients_and_optimizer_state_are_counted_once():
    layer = nn.Linear(10, 10, bias=False)
    model = nn.Sequential(layer, layer)
    model.register_buffer('table', torch.zeros(8, dtype=torch.float16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    assert_holds(model, optimizer, (416, 0, 0))
    model(torch.ones(10)).sum().backward()
    optimizer.step()
    assert_holds(model, optimizer, (416, 400, 400))


@pytest.mark.filterwarnings('ignore:Lazy modules')
def test_lazy_weights_and_sparse_gradients_are_left_out():
    model = nn.ModuleList([nn.Embedding(5, 2, sparse=True), nn.LazyLinear(3)])
    model[0](torch.tensor([1])).sum().backward()
    assert_holds(model, None, (40, 0, 0))


def test_no_gpu_is_asked_before_cuda_has_started(monkeypatch):
    asked = stand_in_gpus(monkeypatch, (1, 1))
    monkeypatch.setattr(torch.cuda, 'is_initialized', lambda: False)
    assert read_gpus(nn.Identity(), every_visible=True) == asked == []


def test_only_gpus_in_use_or_given_to_data_parallel_are_asked(monkeypatch):
    asked = stand_in_gpus(monkeypatch, (10, 4), (16, 0), (None, 0))
    first, full = read_gpus(data_parallel(nn.Identity(), [0, 2]))
    assert asked == [0, 2]
    assert (first.allocated, first.reserved, first.free) == (2 * GIB, 4 * GIB, 10 * GIB)
    assert (full.number, full.free) == (2, None)


@pytest.mark.parametrize(
    'visible, expected', [(None, {1: 5}), ('3, 0', {2: 6}), ('GPU-ab', {3: 7}), ('9', {})]
)
def test_processes_are_those_of_the_card_that_cuda_calls_zero(monkeypatch, visible, expected):
    stand_in_gpus(monkeypatch, (1, 1))
    stand_in_nvml(monkeypatch, {0: {1: 5, os.getpid(): None}, 3: {2: 6}, 'GPU-ab': {3: 7}})
    if visible:
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', visible)
    assert read_gpus(nn.Identity())[0].processes == expected


def test_the_card_is_found_by_its_uuid_where_nvml_numbers_it_differently(monkeypatch):
    stand_in_gpus(monkeypatch, (1, 1))
    stand_in_nvml(monkeypatch, {0: {1: 5}, 'GPU-ab': {3: 7}})
    monkeypatch.setattr(torch.cuda, 'get_device_properties', lambda _: SimpleNamespace(uuid='ab'))
    assert read_gpus(nn.Identity())[0].processes == {3: 7}


@pytest.mark.only_on('cuda', reason='it needs the real NVML')
def test_nvml_lists_a_process_as_large_as_this_one():
    pytest.importorskip('pynvml')
    held = torch.ones(2**28, dtype=torch.uint8, device='cuda')
    (gpu,) = read_gpus(nn.Identity())
    assert max(gpu.processes.values()) >= gpu.reserved >= held.numel()
