"""GPU figures here are stand-ins: these tests check the reasoning, not CUDA."""

import os

import torch
from torch import nn

from mmoom.oom.explain import explain_out_of_memory
from tests.diagnose.cases import BARE, CASES, FULL, MEMORY_LIMIT, SCATTER
from tests.memory.test_cuda import GIB, data_parallel, stand_in_gpus, stand_in_nvml

MIB = 2**20


def test_the_cap_the_holdings_and_the_three_largest_modules_are_named():
    model = nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    activations = {'stem': MIB, 'neck': 9 * MIB, 'head': 3 * MIB, 'body': 20 * MIB}
    cause, held, saved = explain_out_of_memory(
        MEMORY_LIMIT, model, optimizer, activations
    ).splitlines()
    assert cause.startswith('process-cap: 61.5 MiB of tensors + 2.0 MiB requested')
    assert held == 'Weights take 1.0 MiB, gradients 1.0 MiB and optimizer state 2.0 MiB.'
    assert saved == 'Most saved activations: body 20.0 MiB, neck 9.0 MiB, head 3.0 MiB.'


def test_modules_that_saved_next_to_nothing_are_not_named():
    advice = explain_out_of_memory(MEMORY_LIMIT, nn.Identity(), None, {'body': MIB, 'loss': 28})
    assert advice.endswith('Most saved activations: body 1.0 MiB.')


def test_a_model_that_fills_the_limit_alone_is_said_to():
    model = nn.Linear(4096, 3800, bias=False, device='meta')
    advice = explain_out_of_memory(MEMORY_LIMIT, model, None, {})
    assert '96% of the 62.0 MiB available, whatever the batch' in advice
    assert 'activations' not in advice


def test_a_bare_error_in_scatter_points_at_the_full_gpu_and_its_holder(monkeypatch):
    stand_in_gpus(monkeypatch, (12, 3), (0.01, 0), (15, 0))
    stand_in_nvml(monkeypatch, {0: {}, 1: {4242: 15 * GIB, os.getpid(): GIB // 2}, 2: {}})
    first = explain_out_of_memory(SCATTER, nn.Identity(), None, {}).splitlines()[0]
    assert first.startswith('other-process: GPU 1 is full.')
    assert 'Process 4242 has 15.00 GiB' in first and "A smaller batch won't help" in first


def test_a_gpu_with_no_room_for_a_context_is_found_without_a_traceback(monkeypatch):
    stand_in_gpus(monkeypatch, (12, 3), (None, 0))
    advice = explain_out_of_memory(BARE, data_parallel(nn.Identity(), [0, 1]), None, {})
    assert "GPU 1 is too full even to start CUDA on it. A smaller batch won't help" in advice


def test_a_bare_error_on_a_gpu_that_this_process_filled_blames_the_batch(monkeypatch):
    stand_in_gpus(monkeypatch, (0.01, 15.2))
    advice = explain_out_of_memory(BARE, nn.Identity(), None, {})
    assert advice.startswith('batch-too-large') and "won't help" not in advice


def test_a_gpu_that_has_emptied_since_is_not_called_full(monkeypatch):
    stand_in_gpus(monkeypatch, (14, 1))
    advice = explain_out_of_memory(BARE, nn.Identity(), None, {})
    assert advice.startswith('other-process (likely): CUDA itself')
    assert 'GPU 0 now: 14.00 GiB free of 16.00 GiB' in advice


def test_what_the_error_itself_shows_outranks_later_readings(monkeypatch):
    stand_in_gpus(monkeypatch, (0.01, 1))
    for error, cause in (FULL, 'batch-too-large'), (CASES['exabyte'][0], 'single-allocation'):
        assert explain_out_of_memory(error, nn.Identity(), None, {}).startswith(cause)


def test_in_a_container_this_process_is_not_taken_for_a_neighbour(monkeypatch):
    stand_in_gpus(monkeypatch, (0.01, 15.2))
    stand_in_nvml(monkeypatch, {0: {os.getpid() + 1: int(15.9 * GIB)}})
    advice = explain_out_of_memory(BARE, nn.Identity(), None, {})
    assert advice.startswith('batch-too-large') and 'one of these may be this process' in advice
