"""A small network under Guard, with faults that come from outside it."""

import math

import torch
from torch import nn

from mmoom import Guard
from mmoom.events.file import read_events
from tests.support.faults import fail_allocation


def network(extra=nn.Identity):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), extra(), nn.Tanh())
        for _ in range(4)
    ]
    return nn.Sequential(nn.Linear(16, 16), *blocks, nn.Linear(16, 3))


def guard_for(model, trained=None, **options):
    return Guard(model, torch.optim.SGD((trained or model).parameters(), lr=0.1), **options)


class Backward:
    """The next `times` backward passes through this parameter call `fault` on its gradient."""

    def __init__(self, parameter, times=0, fault=fail_allocation):
        self.times, self.fault = times, fault
        parameter.register_hook(self._hook)

    def _hook(self, gradient):
        if self.times <= 0:
            return None
        self.times -= 1
        return self.fault(gradient)


def to_nan(gradient):
    return gradient * math.nan


def events_in(folder, kind):
    events = [event for file in folder.glob('mmoom/*') for event in read_events(file)]
    return [event for event in events if event['kind'] == kind]
