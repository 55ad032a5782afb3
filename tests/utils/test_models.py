from types import SimpleNamespace

import torch
from torch import nn

from mmoom.utils.models import device_of


def test_a_model_whose_shards_are_offloaded_computes_on_its_meshs_device(monkeypatch):
    model = nn.Linear(2, 2)
    assert device_of(model) == torch.device('cpu')
    model.weight.device_mesh = SimpleNamespace(device_type='cuda')
    monkeypatch.setattr(torch.cuda, 'current_device', lambda: 3)
    assert device_of(model) == torch.device('cuda', 3)
