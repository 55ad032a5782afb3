import itertools

import torch
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import CheckpointHook
from mmengine.optim import OneCycleLR, OptimWrapper
from mmengine.runner import Runner

from mmoom.integrations.mmengine.private import (
    ANNEALINGS,
    PREPARATIONS,
    PUBLISH,
    SAVE_BEST,
    SAVE_REGULAR,
    rewind,
    set_iteration_count,
)


def test_the_count_decides_when_a_window_ends():
    wrapper = OptimWrapper(torch.optim.SGD([torch.zeros(1)], lr=1), accumulative_counts=3)
    set_iteration_count(wrapper, 2)
    assert wrapper.should_sync() and wrapper.inner_count == 2


def test_the_checkpoint_hook_saves_through_two_methods():
    assert SAVE_REGULAR in CheckpointHook.after_train_epoch.__code__.co_names
    assert SAVE_REGULAR in CheckpointHook.after_train_iter.__code__.co_names
    assert SAVE_BEST in CheckpointHook.after_val_epoch.__code__.co_names


def test_the_methods_that_prepare_publish_and_anneal_exist():
    assert set(PREPARATIONS) <= set(Runner.train.__code__.co_names)
    assert PUBLISH in CheckpointHook.after_train.__code__.co_names
    assert all(hasattr(OneCycleLR, name) for name in ANNEALINGS)


def test_an_infinite_sampler_starts_again():
    sampler = InfiniteSampler(range(50), seed=1)
    first = list(itertools.islice(sampler, 5))
    rewind(sampler)
    assert list(itertools.islice(sampler, 5)) == first
