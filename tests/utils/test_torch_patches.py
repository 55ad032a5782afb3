"""Each of these fails if the private name behind its patch moves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import binary_cross_entropy
from torch.utils.data import DataLoader

from mmoom.utils import torch_patches as patches


@pytest.mark.parametrize('loss', [F.binary_cross_entropy, binary_cross_entropy, nn.BCELoss()])
def test_every_spelling_of_binary_cross_entropy_is_wrapped(loss):
    with patches.wrapped_bce(lambda *_: 'wrapped'):
        assert loss(torch.rand(2), torch.rand(2)) == 'wrapped'


@pytest.mark.parametrize('allowed', [True, False])
def test_autocast_made_earlier_can_be_turned_off(allowed):
    multiply = torch.autocast('cpu', dtype=torch.bfloat16)(torch.mm)
    with patches.vetted_autocast(lambda: allowed):
        dtype = multiply(torch.ones(1, 1), torch.ones(1, 1)).dtype
    assert dtype == (torch.bfloat16 if allowed else torch.float32)


def test_persistent_workers_can_be_replaced():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    first = iter(loader)
    patches.stop_workers(loader)
    assert iter(loader) is not first


def test_an_optimizers_foreach_step_is_wrapped():
    weight, steps = nn.Parameter(torch.ones(2)), []
    weight.grad = torch.ones(2)
    with patches.wrapped_foreach_steps(lambda step, *_, **__: steps.append(step)):
        torch.optim.Adam([weight], foreach=True).step()
    assert len(steps) == 1 and weight.tolist() == [1, 1]
