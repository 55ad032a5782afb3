"""Leaks, and things that look like them, to add to a run from outside."""

import resource
from collections import deque

import numpy as np
import torch
from mmengine.hooks import Hook

from mmoom.memory.process import footprint
from tests.support.runs import Call

MIB = 2**20


def block(mib=0.5):
    return torch.ones(int(mib * MIB), dtype=torch.uint8)


def _part(runner):
    return getattr(runner.model, 'neck', runner.model.backbone)


def list_on_a_module(mib=0.5, container=list, keep=None):
    """`feature_history`, on the neck or else the backbone, gains `mib` in each training step."""

    def remember(module, *_):
        if module.training:
            module.feature_history.append(block(mib))
            if keep and len(module.feature_history) > keep:
                module.feature_history.pop(0)

    def install(runner):
        _part(runner).feature_history = container()
        _part(runner).register_forward_hook(remember)

    return Call(before_train=install)


def bounded_queue(length):
    return list_on_a_module(container=lambda: deque(maxlen=length))


def running_sum(mib=0.5):
    """`total` adds up a statistic that backward never reaches, whose graph saves `mib`."""

    def add(module, _, output):
        if module.training:
            feature = output if torch.is_tensor(output) else output[0]
            module.total += (feature.mean() * feature.new_ones(int(mib * MIB) // 4)).mean()

    def install(runner):
        _part(runner).total = 0
        _part(runner).register_forward_hook(add)

    return Call(before_train=install)


class SumOfLosses(Hook):
    """The classic `self.total += loss`, which keeps graphs whose tensors backward has freed."""

    total = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.total += outputs['loss']


class CachingTransform:
    def __init__(self, mib=0.25):
        self.size, self.cache = int(mib * MIB), {}

    def __call__(self, packed):
        self.cache[len(self.cache)] = np.ones(self.size, np.uint8)
        return packed


def cap_data(mib, at=5):
    """From iteration `at`, RLIMIT_DATA leaves `mib` more. For a process of its own."""

    def cap(runner):
        if runner.iter == at:
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            resource.setrlimit(resource.RLIMIT_DATA, (footprint().data + mib * MIB, hard))

    return Call(before_train_iter=cap)


class Cycle:
    def __init__(self):
        self.itself, self.tensor = self, block()
