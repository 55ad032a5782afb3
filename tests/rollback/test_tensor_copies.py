"""Small tensors of one kind share a copy. Each must still get its own values back."""

import math

import pytest
import torch

from mmoom.rollback import tensor_copies
from mmoom.rollback.tensor_copies import TensorCopies
from tests.support import devices


def targets():
    shapes = [(), (), (0,), (3,), (1,), (0, 4), (2, 4), (3, 1), (2, 1, 3), (1, 2, 2)]
    values = [torch.arange(math.prod(one)).view(one) + 7 * at for at, one in enumerate(shapes)]
    kinds = (torch.int64, torch.float32, torch.bool)
    found = [one.to(devices.device(), kind, copy=True) for one in values for kind in kinds]
    return [*found, torch.arange(6.0, device=devices.device()).view(2, 3).t()]


def fill(tensor):
    tensor.zero_()


def reshape(tensor):
    tensor.unsqueeze_(0).zero_()


def rebind(tensor):
    tensor.data = tensor.new_ones(5, 5)


def described(tensors):
    return [(one.shape, one.dtype, one.is_contiguous(), one.tolist()) for one in tensors]


@pytest.mark.parametrize('change', [fill, reshape, rebind])
@pytest.mark.parametrize('can_join', [True, False])
def test_each_gets_its_own_values_and_shape_back(monkeypatch, change, can_join):
    def run_out(group):
        raise MemoryError

    if not can_join:
        monkeypatch.setattr(tensor_copies, 'joined', run_out)
    tensors = targets()
    copies = TensorCopies(tensors, with_large=False, on_host=False)
    for _ in range(2):
        for tensor in tensors:
            change(tensor)
        assert described(tensors) != described(targets())
        copies.restore()
        assert described(tensors) == described(targets())
