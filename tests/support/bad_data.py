"""What each rank does in the distributed tests of bad data."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from mmoom import TrainingStopped
from tests.support import faults
from tests.support.cluster import assert_ranks_agree
from tests.support.distributed import assert_like, sample_of, train, window
from tests.support.image_files import cut, write_set
from tests.support.runs import ALL_HOOKS, assert_same
from tests.support.small import guard_for, network

SYNCED = dict(synced=True)


def labelled(value, *ids):
    def transform(packed):
        if packed['data_samples'].img_id in ids:
            packed['data_samples'].gt_instances.labels.fill_(value)
        return packed

    return dict(transforms=[transform])


def label_on_one_rank(folder, counts):
    dataset = labelled(7, sample_of(0, 1), sample_of(3, 0))
    run = train(folder, SYNCED, ALL_HOOKS, iters=6, dataset=dataset, **window(counts))
    assert_like(run, train(folder, SYNCED, [faults.Omit({0, 3})], iters=6, **window(counts)))
    return [(e['iter'], e['samples'][0]['rank']) for e in run.events('data', 'skip')]


def damaged_files_on_one_rank(folder):
    """In the second iteration, rank 1 has no sample at all."""
    own = folder / f'rank{dist.get_rank()}'
    sampler = dict(type='DefaultSampler', shuffle=False)
    loader = dict(dataset=write_set(own, 16), batch_size=2, sampler=sampler)
    reference = train(folder, SYNCED, [faults.Omit({1, 2})], train_dataloader=loader)
    for index in (5, 7, 8):
        cut(own / f'{index}.png')
    run = train(folder, SYNCED, ALL_HOOKS, train_dataloader=loader)
    assert_like(run, reference)
    return [[s['file'][-5:] for s in e['samples']] for e in run.events('data', 'skip')]


def labels_that_stay_bad(folder):
    hooks = [dict(type='NaNSkipHook', max_consecutive=2)]
    with pytest.raises(TrainingStopped) as raised:
        train(folder, SYNCED, hooks, dataset=labelled(7, *range(1, 16, 2)))
    return str(raised.value)


def complaints_under_guard(folder):
    """Each rank has one bad sample, in another row."""
    images = torch.randn(2, 16, generator=torch.Generator().manual_seed(dist.get_rank()))
    good, bad = torch.tensor([0, 1]), torch.tensor([0, 1])
    bad[dist.get_rank()] = 5

    def weights(*batches):
        model = DistributedDataParallel(network())
        guard = guard_for(model)
        for labels in batches:
            guard.step(lambda x, y: F.cross_entropy(model(x), y), images, labels)
        assert_ranks_agree(model)
        return model.state_dict()

    assert_same(weights(good, bad, good), weights(good, good))
