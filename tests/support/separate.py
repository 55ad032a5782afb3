"""What each rank does in the tests of MMSeparateDistributedDataParallel and of DDPStrategy."""

import random

import torch.distributed as dist
from mmengine.runner import Runner

from mmoom.utils.patching import patched
from tests.support import distributed, faults, gans, runs
from tests.support.cluster import assert_ranks_agree
from tests.support.distributed import SyncCentre, assert_like, sample_of
from tests.support.gans import Omit, gan, state_of
from tests.support.runs import ALL_HOOKS, DIVERGENCE, assert_same

HOOKS = [*ALL_HOOKS, DIVERGENCE]
GUARD = dict(type='GuardHook')
SAVING = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3))


def shared_folder(folder):
    name = [f'run{random.SystemRandom().random()}']
    dist.broadcast_object_list(name)
    return folder / name[0]


def train(folder, model, hooks, ddp=None, is_synced=False, **settings):
    def wrap(runner, _, module):
        if is_synced:
            module.generator[0].append(SyncCentre())
        return gans.wrapped_separately(module, **(ddp or {}))

    settings.update(launcher='pytorch', world_size=dist.get_world_size())
    with patched(Runner, 'wrap_model', wrap):
        run = runs.train(model, hooks, work_dir=shared_folder(folder), **{'iters': 7, **settings})
    assert_ranks_agree(run.model)
    return run


def _gan(style, every=1, counts=1, ddp=None, is_synced=False):
    model = gan(style, every=every, has_spare='find_unused_parameters' in (ddp or {}))
    return model, dict(ddp=ddp, is_synced=is_synced, optim=gans.optim(accumulative_counts=counts))


def healthy(folder, **set_up):
    model, settings = _gan(**set_up)
    run = train(folder, model, HOOKS, **settings)
    assert_same(state_of(run), state_of(train(folder, model, [], **settings)))


def faults_on_one_rank(folder, **set_up):
    model, settings = _gan(**set_up)
    in_backward = dict(backward=True, times=1)
    failures = [
        faults.Inject('generator.module.1', {1}, faults.fail_allocation, rank=0, **in_backward),
        faults.Inject('discriminator.module.1', {0, 4}, faults.fail_allocation, rank=1, times=1),
        faults.Inject('discriminator.module.0', {2}, faults.fail_allocation, rank=1, **in_backward),
    ]
    nan = faults.Inject('generator.module.1', {3}, faults.to_nan, rank=1, backward=True)
    dataset = dict(faults={sample_of(6, 0): 'nan'})
    run = train(folder, model, [*HOOKS, *failures, nan], iters=8, dataset=dataset, **settings)
    assert sum(one.fired for one in failures) == (1, 3)[dist.get_rank()]
    assert [event['iter'] - 1 for event in run.events('non_finite', 'skip')] == [3, 6]
    reference = train(folder, model, [Omit({3, 6})], iters=8, **settings)
    assert_same(state_of(run), state_of(reference))
    assert not run.events('rollback') and 'could not' not in run.log


def resumes(folder, **set_up):
    model, settings = _gan(**set_up)
    settings.update(iters=9)
    whole = train(folder, model, [GUARD], default_hooks=SAVING, **settings)
    dist.barrier()
    for iteration in (3, 6):  # within a window, and between two
        again = dict(resume=True, load_from=f'{whole.runner.work_dir}/iter_{iteration}.pth')
        resumed = train(folder, model, [GUARD], **again, **settings)
        assert resumed.events('resume', 'exact')
        assert_same(state_of(resumed), state_of(whole))


def with_one_optimizer(folder):
    """Most of mmagic's configs have this wrapper, also those that are no GAN."""
    model = dict(type='Toy', dropout=0.0, frozen_norm=True)
    settings = dict(batch=4, optim=dict(accumulative_counts=2))
    last = dist.get_world_size() - 1
    failure = faults.Inject(
        'backbone.module.1', {0, 3}, faults.fail_allocation, backward=True, times=1, rank=last
    )
    dataset = dict(faults={4 * 5 * dist.get_world_size(): 'nan'})
    run = train(folder, model, [*HOOKS, failure], dataset=dataset, **settings)
    assert_like(run, train(folder, model, [faults.Omit({5})], **settings))
    split = train(folder, model, [*HOOKS, faults.AtMost(2)], **settings)
    assert split.events('oom', 'split')
    assert_same(split.weights, train(folder, model, [], **settings).weights, atol=1e-6)


def one_ddp_retries_a_backward(folder):
    failure = faults.Inject('backbone.1', {0, 2}, faults.fail_allocation, backward=True, times=1)
    run = distributed.train(folder, {}, [*HOOKS, failure])
    assert_same(run.weights, distributed.train(folder, {}, []).weights)


def flexible_runner_validates_and_resumes(folder):
    from tests.support.integrations.flexible_runner import FlexibleRunner, strategy

    def train(hooks, **settings):
        settings.update(launcher='pytorch', world_size=dist.get_world_size(), strategy=strategy())
        settings.update(runner_type=FlexibleRunner, iters=7, val=dict(length=6), val_interval=2)
        return runs.train('toy', hooks, work_dir=shared_folder(folder), **settings)

    whole = train([GUARD], default_hooks=SAVING)
    assert_same(whole.weights, train([]).weights)
    resumed = train([GUARD], resume=f'{whole.runner.work_dir}/iter_3.pth')
    assert resumed.events('resume', 'exact') and 'could not' not in whole.log + resumed.log
    assert_same(resumed.weights, whole.weights)
