"""mmengine's Runner with an OptimWrapperDict. Each fault comes after the critic's update."""

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapperDict
from torch import nn

from tests.support import devices, gans
from tests.support.integrations import job as jobs
from tests.support.integrations import runner


class Model(BaseModel):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.critic = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, rows, labels, mode):
        raise NotImplementedError

    def train_step(self, data, optim_wrapper):
        data = self.data_preprocessor(data, True)
        noise = torch.randn_like(data['rows'])
        optim_wrapper['critic'].update_params(F.softplus(self.critic(noise)).mean())
        self.critic.requires_grad_(False)
        with optim_wrapper['net'].optim_context(self.net):
            loss = self.net(**data) * self.critic(data['rows']).sigmoid().mean()
            optim_wrapper['net'].update_params(loss)
        self.critic.requires_grad_(True)
        return dict(loss=loss.detach())


def train(job):
    model = Model(job.net()).to(devices.device())
    state = model.state_dict()
    wrapper = OptimWrapperDict(
        net=runner.wrapper_for(model.net.parameters()),
        critic=runner.wrapper_for(model.critic.parameters(), window=1),
    )
    wrapped = gans.wrapped_separately(model) if jobs.world_size() > 1 else model
    runner.run(job, wrapped, wrapper, runner.hooks_for(job, gans.Omit))
    return state
