"""A GPU's memory as a test needs it: its peak, and a card of another size."""

import gc
from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.support import devices

needs_cuda = pytest.mark.only_on('simulated', 'cuda', reason='it needs a CUDA device')
sized_for_the_cpu = pytest.mark.only_on(
    'cpu', reason="its memory limit is too small for CUDA's segments; tests/cuda has its GPU form"
)


def shrink():
    """On the simulated device, sides are divided by this and sizes in bytes by its square."""
    return 4 if devices.name() == 'simulated' else 1


def side(pixels):
    return pixels // shrink()


def mib(count):
    return int(count * 2**20) // shrink() ** 2


def clear():
    from mmengine.logging import MessageHub

    MessageHub._instance_dict.clear()
    gc.collect()
    torch.cuda.empty_cache()


def failed_allocations():
    return torch.cuda.memory_stats_as_nested_dict()['num_ooms']


def flushes():
    """How often the allocator was full, waited for the device, and gave its cache back."""
    return torch.cuda.memory_stats_as_nested_dict()['num_alloc_retries']


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def assert_same_up_to_cudnn(weights, expected):
    """If a workspace doesn't fit, cuDNN takes another algorithm. Simulated, it is bit for bit."""
    from tests.support.runs import assert_same  # it imports mmengine, which must come late

    rtol, atol = (1e-4, 1e-5) if devices.name() == 'cuda' else (0, 0)
    assert_same(weights, expected, atol, rtol)


def slow_copies():
    """On the simulated device, a race between streams then fails the test."""
    if devices.name() != 'simulated':
        return nullcontext()
    from tests.support import simulated_cuda

    return simulated_cuda.slow_copies()


def with_peak(work):
    """Return `work()` on the host, and the memory that it left reserved. That is then released."""
    clear()
    result = on_host(work())
    reserved = torch.cuda.memory_reserved()
    clear()
    return result, reserved


@contextmanager
def of_size(size):
    """A real card is shared with other tests, so there only torch's allocator is held to this."""
    if devices.name() == 'simulated':
        from mmoom.utils.patching import patched
        from tests.support.simulated_cuda import memory

        with patched(memory, 'total', int(size)), patched(memory, 'outside', 0):
            yield
        return
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
