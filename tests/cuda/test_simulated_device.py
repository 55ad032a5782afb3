"""What the other tests take from the device. A real GPU must pass these too."""

import copy
import pickle
import threading

import pytest
import torch

from tests.support import card, syncs
from tests.support.card import mib

pytestmark = card.needs_cuda


def test_tensors_on_two_devices_do_not_mix():
    ones = torch.ones(2, device='cuda')
    assert (ones * torch.tensor(2.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match='same device'):
        ones * torch.ones(2)


def test_backward_has_a_thread_of_its_own():
    threads, weight = [], torch.ones(2, device='cuda', requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.current_thread()))
    weight.sum().backward()
    assert threads and threads[0] is not threading.main_thread()


@pytest.mark.parametrize('module', [torch.cuda, torch.cuda.random], ids=['cuda', 'cuda.random'])
def test_the_device_has_a_random_state_of_its_own(module):
    host, device = torch.get_rng_state(), module.get_rng_state()
    drawn = torch.rand(4, device='cuda')
    assert torch.equal(torch.get_rng_state(), host)
    module.set_rng_state(device)
    assert torch.equal(torch.rand(4, device='cuda'), drawn)
    torch.cuda.random.set_rng_state_all([device])
    assert torch.equal(torch.cuda.random.get_rng_state_all()[0], device)


def test_reading_a_value_is_a_sync_and_a_non_blocking_copy_is_not():
    ones, counts = torch.ones(2, device='cuda'), []
    for action in (ones.tolist, ones.nonzero, ones.sin, lambda: ones.to('cpu', non_blocking=True)):
        with syncs.counted(counts):
            action()
    assert counts == [1, 1, 0, 0]


def test_the_cache_keeps_freed_memory_and_serves_it_past_a_later_limit():
    def allocate():
        return torch.empty(mib(400), dtype=torch.uint8, device='cuda').numel()

    before = torch.cuda.memory_reserved()
    allocate()
    assert torch.cuda.memory_reserved() == before + mib(400)
    with card.of_size(before + mib(200)):
        assert allocate()
        torch.cuda.empty_cache()
        with pytest.raises(RuntimeError, match='CUDA out of memory'):
            allocate()


@pytest.mark.parametrize('duplicate', [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_their_values_and_their_device(duplicate):
    values = duplicate(torch.arange(4.0, device='cuda')[1:])
    assert values.is_cuda and values.tolist() == [1, 2, 3]
