"""Bad samples, reference runs without them, and what each rank does in the distributed tests."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from torch.nn.parallel import DistributedDataParallel

from mmoom import TrainingStopped
from tests.support import faults
from tests.support.cluster import assert_ranks_agree
from tests.support.data import file_name
from tests.support.distributed import assert_like, sample_of, train, window
from tests.support.image_files import cut, write_set
from tests.support.runs import ALL_HOOKS, Call, assert_same
from tests.support.small import guard_for, network

SYNCED = dict(synced=True)


def labelled(value, *ids):
    def transform(packed):
        if packed['data_samples'].img_id in ids:
            packed['data_samples'].gt_instances.labels.fill_(value)
        return packed

    return dict(transforms=[transform])


class Without(faults.AroundStep):
    """The reference: these samples never reach the model. With `fills`, the others are repeated."""

    def __init__(self, *ids, fills=False):
        super().__init__()
        self.ids, self.fills = ids, fills

    def around(self, runner, step, data, optim_wrapper):
        samples = data['data_samples']
        rows = [i for i, s in enumerate(samples) if s.img_id not in self.ids]
        rows = (rows * len(samples))[: len(samples)] if self.fills else rows
        data = {key: [data[key][i] for i in rows] for key in data}
        return step(data, optim_wrapper=optim_wrapper)


def poisoned_by(ids, where='loss'):
    """These samples look sound, and make a step non-finite."""

    def poison(runner):
        model = faults.inner(runner)
        forward = model.forward

        def poisoned(inputs, data_samples, mode):
            loss = forward(inputs, data_samples, mode)['loss_cls']
            if any(sample.img_id in ids for sample in data_samples):
                loss = loss + (torch.inf if where == 'loss' else (0 * loss).sqrt())
            return dict(loss_cls=loss)

        model.forward = poisoned

    return Call(before_train=poison)


def label_on_one_rank(folder, counts):
    bad, settings = (sample_of(0, 1), sample_of(3, 0)), dict(iters=6, **window(counts))
    run = train(folder, SYNCED, ALL_HOOKS, dataset=labelled(7, *bad), **settings)
    assert_like(run, train(folder, SYNCED, [Without(*bad)], **settings))
    return [(e['iter'], e['samples'][0]['rank']) for e in run.events('data', 'leave_out')]


def non_finite_samples_on_both_ranks(folder, model, gathers):
    """Collectives spread a NaN to the other rank. One that `gathers` needs batches of one size."""

    def gather(scores):
        dist.all_gather([torch.empty_like(scores) for _ in range(2)], scores.detach())

    bad = [8 * at + place for at, place in [(0, 1), (1, 2), (2, 3), (3, 4), (3, 7), (5, 5)]]
    shared, settings = [faults.Inject('head', range(6), gather)] * gathers, dict(iters=6, batch=4)
    dataset = dict(faults=dict.fromkeys(bad[::2], 'nan'))
    hooks = [*ALL_HOOKS, *shared, poisoned_by(bad[1::2])]
    run = train(folder, model, hooks, dataset=dataset, **settings)
    reference = [Without(*bad, fills=gathers), faults.Omit(range(3))]
    assert_like(run, train(folder, model, reference, **settings))
    left_out = [s['file'] for event in run.events('data', 'leave_out') for s in event['samples']]
    assert left_out == [f'data/{file_name(index)}' for index in bad[3:]]


def a_fault_of_one_rank_itself(folder):
    fault = faults.Inject('head', range(1, 12, 2), faults.to_nan, rank=1)
    run = train(folder, {}, [*ALL_HOOKS, fault], iters=12)
    assert_like(run, train(folder, {}, [faults.Omit(range(1, 12, 2))], iters=12))
    assert not run.events('data') and 'Fix or remove' not in run.log


def damaged_files_on_one_rank(folder):
    """In the second iteration, rank 1 has no sample at all, and gets those of rank 0."""
    own = folder / f'rank{dist.get_rank()}'
    dataset = write_set(own, 16)

    sampler = dict(type='DefaultSampler', shuffle=False)
    loader = dict(dataset=dataset, batch_size=2, sampler=sampler)

    class AsIfLoaded(faults.AroundStep):
        def around(self, runner, step, data, optim_wrapper):
            if rows := {(1, 1): [4, 6], (2, 0): [10]}.get((runner.iter, runner.rank)):
                data = pseudo_collate([runner.train_dataloader.dataset[row] for row in rows])
            return step(data, optim_wrapper=optim_wrapper)

    reference = train(folder, SYNCED, [AsIfLoaded()], train_dataloader=loader)
    for index in (5, 7, 8):
        cut(own / f'{index}.png')
    run = train(folder, SYNCED, ALL_HOOKS, train_dataloader=loader)
    assert_like(run, reference)
    return [[s['file'][-5:] for s in e['samples']] for e in run.events('data', 'leave_out')]


def labels_that_stay_bad(folder):
    hooks = [dict(type='NaNSkipHook', max_share=0.01)]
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
        for batch in batches:
            guard.step(lambda x, y: F.cross_entropy(model(x), y), *batch)
        assert_ranks_agree(model)
        return model.state_dict()

    good, rest = (images, good), (images[bad < 5], bad[bad < 5])
    assert_same(weights(good, (images, bad), good), weights(good, rest, good))
