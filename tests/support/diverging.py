"""What each rank does in the distributed tests of DivergenceHook."""

import torch.distributed as dist

from tests.support import faults
from tests.support.data import file_name
from tests.support.distributed import assert_like, sample_of, train, window
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, assert_same


def steep_on_rank(rank, iteration):
    """One more term, so steep that its update overshoots."""
    scores = []

    def add(loss):
        return loss + 1e6 * (scores.pop() - 1).square().mean()

    return [
        faults.Inject('head', [iteration], scores.append, rank=rank),
        faults.Inject('criterion', [iteration], add, rank=rank),
    ]


def spike_on_one_rank(folder, model, counts):
    dataset = dict(faults={sample_of(13, 1): 'bright'})
    settings = dict(iters=18, optim=dict(accumulative_counts=counts))
    hooks = [*ALL_HOOKS, DIVERGENCE, *steep_on_rank(0, 15)]
    run = train(folder, model, hooks, dataset=dataset, **settings)
    assert_like(run, train(folder, model, [faults.Omit([13, 15])], **settings))
    bright, lossy = run.events('divergence', 'skip')
    assert f'on rank 1. data/{file_name(sample_of(13, 1))} has values' in bright['message']
    assert lossy['ranks'] == [0]
    dist.barrier()
    return sorted(path.name for path in folder.glob('*/*/mmoom/replay/*.step'))


def harmless_spike_on_one_rank(folder, model, counts, ddp):
    def hooks():
        return [faults.Inject('criterion', [12, 13], lambda loss: loss * 1e4, rank=1)]

    settings = dict(iters=18, ddp=ddp, **window(counts))
    run = train(folder, model, [*ALL_HOOKS, DIVERGENCE, *hooks()], **settings)
    assert_like(run, train(folder, model, hooks(), **settings))
    assert dist.get_rank() or 'showed no harm' in run.log


def resumed_with_other_losses(folder):
    """Rank 1's loss has 1,000 times the weight, and its first step after the resume is a spike."""

    def hooks():
        heavier = faults.Inject('criterion', range(99), lambda loss: loss * 1e3, rank=1)
        saving = dict(type='CheckpointHook', by_epoch=False, interval=15)
        return [DIVERGENCE, heavier, saving]

    first = train(folder, {}, hooks(), iters=15, **window(1))
    dist.barrier()
    resume = dict(resume=True, load_from=f'{first.runner.work_dir}/iter_15.pth', **window(1))
    calm = train(folder, {}, hooks(), iters=18, **resume)
    spike = faults.Inject('criterion', [15], lambda loss: loss * 1e3, rank=1)
    spiky = train(folder, {}, [*hooks(), spike], iters=18, **resume)
    return ['stands out' in run.log for run in (calm, spiky)]


def divergence(folder, model, counts):
    def spoil(runner):
        runner.optim_wrapper.optimizer.param_groups[0]['lr'] = 1e30 if runner.iter == 11 else 1e-3

    hooks = [DIVERGENCE, Call(before_train_iter=spoil)]
    run = train(folder, model, hooks, iters=20, **window(counts))
    assert [event['iter'] for event in run.events('divergence', 'rewind')] == [15]
    omitted = train(folder, model, [faults.Omit(range(15))], iters=20, **window(counts))
    assert_same(run.weights, omitted.weights)
