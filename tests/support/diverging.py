"""What each rank does in the distributed tests of DivergenceHook."""

import torch.distributed as dist

from tests.support import faults
from tests.support.data import file_name
from tests.support.distributed import assert_like, sample_of, train, window
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, assert_same


def spike_on_one_rank(folder, model, counts):
    dataset = dict(faults={sample_of(13, 1): 'bright'})
    loss = faults.Inject('criterion', [15], lambda value: value * 1e5, rank=0)
    settings = dict(iters=18, **window(counts))
    run = train(folder, model, [*ALL_HOOKS, DIVERGENCE, loss], dataset=dataset, **settings)
    assert_like(run, train(folder, model, [faults.Omit([13, 15])], **settings))
    bright, lossy = run.events('divergence', 'skip')
    assert f'on rank 1. data/{file_name(sample_of(13, 1))} has values' in bright['message']
    assert lossy['ranks'] == [0]
    dist.barrier()
    return sorted(path.name for path in folder.glob('*/*/mmoom/replay/*.step'))


def divergence(folder, model, counts):
    def spoil(runner):
        if runner.iter == 13:
            faults.inner(runner).head.weight.data *= 1e8

    hooks = [DIVERGENCE, Call(before_train_iter=spoil)]
    run = train(folder, model, hooks, iters=20, **window(counts))
    assert [event['iter'] for event in run.events('divergence', 'rewind')] == [16]
    omitted = train(folder, model, [faults.Omit(range(16))], iters=20, **window(counts))
    assert_same(run.weights, omitted.weights)
