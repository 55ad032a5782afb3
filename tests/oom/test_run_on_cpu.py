import torch
from mmengine.model import BaseDataPreprocessor
from torch import nn

from mmoom.oom.evaluation_state import moved_to


def test_weights_cached_priors_and_the_preprocessor_move_and_come_back():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    model.priors = [torch.zeros(2)]
    model[0].preprocessor = BaseDataPreprocessor()
    weight, priors = model[0].weight, model.priors
    with moved_to(model, torch.device('meta')):
        assert model(model[0].preprocessor(torch.ones(3, 2))).add(model.priors[0]).is_meta
        model.priors = [torch.zeros(4, device='meta')]  # as a head does for a new image size
    assert model[0].weight is weight and model.priors is priors
    assert model(model[0].preprocessor(torch.ones(3, 2))).add(priors[0]).device.type == 'cpu'
