"""What each rank does in the distributed tests. Each function runs on all ranks at once."""

import copy
import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import MODELS
from mmengine.runner import Runner
from torch import nn

from mmoom import TrainingStopped
from mmoom.distributed.group import current_peers
from mmoom.utils.patching import patched
from tests.support import counted, devices, faults, runs
from tests.support.cluster import assert_ranks_agree
from tests.support.data import file_name
from tests.support.runs import ALL_HOOKS, Call, assert_same
from tests.support.toy import Toy


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        values = values.clone()
        dist.all_reduce(values)
        return values

    backward = forward


class SyncCentre(nn.Module):
    """Has collectives in both passes, as SyncBatchNorm does, which itself needs a GPU."""

    def forward(self, x):
        return x - SumOverRanks.apply(x.mean((0, 2, 3), keepdim=True)) / dist.get_world_size()


@MODELS.register_module(force=True)
class Networked(Toy):
    """A Toy whose ranks talk to each other.

    synced: two blocks have collectives. sync_bn: every BatchNorm is torch's SyncBatchNorm.
    branchy: some ranks use one more layer, depending on the data.
    erratic: every block has collectives. Their number and the blocks' order change now and then.
    """

    def __init__(self, synced=False, sync_bn=False, branchy=False, erratic=False):
        super().__init__(dropout=0.0)
        for block in self.backbone[1::2] if synced else ():
            block.append(SyncCentre())
        if sync_bn:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.backbone)
        channels = 8 if erratic else 3
        self.branch = nn.Conv2d(channels, channels, 1) if branchy else None
        self.erratic = erratic

    def _erratic_backbone(self, x, iteration, branches):
        rng = random.Random(iteration // 3)
        for block in (self.backbone[0], *rng.sample(list(self.backbone[1:]), 3)):
            x = block(x)
            for _ in range(rng.choice([2, 2, 2, 2, 1])):
                x = SyncCentre()(x).tanh()
        # Last, since stock DDP needs its buckets at the same places among the collectives.
        return self.branch(x) if branches else x

    def forward(self, inputs, data_samples, mode):
        branches = self.branch is not None and data_samples[0].img_id % 5 < 2
        if self.erratic:
            iteration = data_samples[0].img_id // (2 * dist.get_world_size())
            self.backbone.forward = lambda x: self._erratic_backbone(x, iteration, branches)
        elif branches:
            inputs = self.branch(inputs)
        return super().forward(inputs, data_samples, mode)


def build(folder, model, hooks, ddp=None, **settings):
    def wrap(runner, _, module):
        options = {'broadcast_buffers': False, 'bucket_cap_mb': 0.002, **(ddp or {})}
        if devices.name() != 'cpu':  # mmengine always passes this, and CPU modules refuse it
            options['device_ids'] = [torch.cuda.current_device()]
        return MMDistributedDataParallel(module.to(devices.device()), **options)

    if model == 'rtmdet':
        settings.update(changes={'use_syncbn': False}, size=settings.get('size', 64))
    if isinstance(model, dict):
        model = {'type': 'Networked', **model}
    name = [f'run{random.SystemRandom().random()}']
    dist.broadcast_object_list(name)
    with patched(Runner, 'wrap_model', wrap):
        settings.update(launcher='pytorch', world_size=dist.get_world_size())
        return runs.build(model, hooks, work_dir=folder / name[0], **settings)


def train(*args, **kwargs):
    run = build(*args, **kwargs)
    run.runner.train()
    assert_ranks_agree(run.model)
    return run


def assert_like(run, reference):
    """Three ranks' sums round by their place in a bucket, and the first round sets those places."""
    assert_same(run.weights, reference.weights, atol=0 if dist.get_world_size() == 2 else 2e-5)


def sample_of(iteration, rank):
    return 2 * iteration * dist.get_world_size() + rank


def window(counts):
    return dict(optim=dict(accumulative_counts=counts, clip_grad=dict(max_norm=5)))


def healthy(folder, model, ddp=None, counts=1):
    settings = dict(ddp=ddp, iters=5, val=dict(length=6))
    run = train(folder, model, ALL_HOOKS, **settings, **window(counts))
    assert_same(run.weights, train(folder, model, [], **settings, **window(counts)).weights)
    assert 'could not' not in run.log


def nan_on_one_rank(folder, model, ddp=None, counts=1, bad=(1,)):
    last = dist.get_world_size() - 1
    dataset = dict(faults={sample_of(iteration, last): 'nan' for iteration in bad})
    run = train(folder, model, ALL_HOOKS, ddp, iters=6, dataset=dataset, **window(counts))
    assert_like(run, train(folder, model, [faults.Omit(bad)], ddp, iters=6, **window(counts)))
    events = run.events('non_finite', 'skip')
    assert [(e['iter'] - 1, e['ranks'], e['rank']) for e in events] == [
        (iteration, [last], dist.get_rank()) for iteration in bad
    ]
    if dist.get_rank() == 0:
        assert f'on rank {last}. data/{file_name(sample_of(bad[0], last))} has' in run.log


def out_of_memory_on_one_rank(folder, model, module, backward, ddp=None, counts=1, at=(0, 3)):
    fault = faults.Inject(module, at, faults.fail_allocation, backward=backward, times=1, rank=1)
    run = train(folder, model, [*ALL_HOOKS, fault], ddp, iters=6, **window(counts))
    assert_like(run, train(folder, model, [], ddp, iters=6, **window(counts)))
    assert fault.fired == (len(at) if dist.get_rank() == 1 else 0)
    assert [event['ranks'] for event in run.events('oom') if 'ranks' in event] == [[1]] * len(at)
    if dist.get_rank() == 0:
        assert 'ran out of memory on rank 1' in run.log


def buckets_sent_before_a_failure(folder, model, module):
    """How many all-reduces DDP has started when backward reaches `module`, and how many in all."""
    sent, before = [], []

    def count(_, bucket):
        sent.append(bucket.index())
        return (
            dist.all_reduce(bucket.buffer(), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    hooks = [
        Call(before_train=lambda runner: runner.model.register_comm_hook(None, count)),
        Call(before_train_iter=lambda _: sent.clear()),
        faults.Inject(module, {3}, lambda _: before.append(len(sent)), backward=True),
    ]
    train(folder, model, hooks)
    return before[0], len(sent)


def limited_to(size, phase='train'):
    """On CUDA, memory_limit would count whole segments, so a meter stands in."""
    if devices.name() == 'cpu' or size is None:
        return [dict(type='AutoBatchHook', memory_limit=size)]
    return [dict(type='AutoBatchHook'), faults.Cap(size, phase)]


def one_rank_is_capped(folder, model, share, ddp=None):
    settings = dict(ddp=ddp, batch=4, size=32)
    free = faults.Cap()
    stock = train(folder, model, [free], **settings)
    limit = int(free.meter.peak * share) if dist.get_rank() == 1 else None
    run = train(folder, model, [ALL_HOOKS[0], *limited_to(limit)], **settings)
    plans = [event['plan'] for event in run.events('oom') if 'plan' in event]
    if plans[-1]['parts'] == 1:
        assert_like(run, stock)
    return plans


class WithoutDDP(Call):
    """The reference's own averaging would confuse DDP's record of which parameters were used."""

    def before_train(self, runner):
        model, step = runner.model, runner.optim_wrapper.step
        model.forward = model.module.forward
        runner.optim_wrapper.step = lambda: (faults.average_gradients(model), step())


def soak(folder, model, ddp, counts):
    rng, size = random.Random(7), dist.get_world_size()
    kinds = ['nan', 'gradient', 'forward', 'backward', 'preprocessor']
    plan = {i: (rng.choice(kinds), rng.randrange(size)) for i in range(90) if rng.random() < 0.45}
    plan_two = {i: (rng.choice(kinds), rng.randrange(size)) for i in plan if rng.random() < 0.3}
    everything = [*plan.items(), *plan_two.items()]
    hooks = []
    for iteration, (kind, rank) in everything:
        module = 'data_preprocessor' if kind == 'preprocessor' else f'backbone.{rng.randrange(4)}.3'
        if kind == 'gradient':
            hooks.append(
                faults.Inject(module, {iteration}, faults.to_nan, backward=True, rank=rank)
            )
        elif kind == 'nan':  # a fault of the rank, so that no sample is left out for it
            hooks.append(faults.Inject(module, {iteration}, faults.to_nan, rank=rank))
        else:
            failure = dict(backward=kind == 'backward', times=1, rank=rank)
            hooks.append(faults.Inject(module, {iteration}, faults.fail_allocation, **failure))
    bad = {i for i, (kind, _) in everything if kind in ('nan', 'gradient')}
    settings = dict(iters=90, size=8, log_level='ERROR')
    run = train(folder, model, [*ALL_HOOKS, *hooks], ddp, **settings, **window(counts))
    assert {event['iter'] - 1 for event in run.events('non_finite', 'skip')} == bad
    assert len(run.events('oom')) > 15 < len(bad)
    reference = [WithoutDDP(), faults.Omit(bad)]
    assert_like(run, train(folder, model, reference, **settings, **window(counts)))


def votes_in_each_step(folder, model, **settings):
    votes, peers = [], current_peers()
    highest = peers.highest

    def counting(*values):
        votes[-1] += 1
        return highest(*values)

    def count_anew(_):
        votes.append(0)

    hooks = [Call(before_train_iter=count_anew, after_train=count_anew), *ALL_HOOKS[:2]]
    start = Call('LOWEST', before_train=lambda _: setattr(peers, 'highest', counting))
    with patched(peers, 'highest', highest):
        run = train(folder, model, [*hooks, start], dict(bucket_cap_mb=25), iters=6, **settings)
    stock = train(folder, model, [], dict(bucket_cap_mb=25), iters=6, **settings)
    assert_same(run.weights, stock.weights)
    return votes[:-1]  # the last are those of the run's summary


def zeros_raise_on_the_healthy_rank(folder):
    """Rank 0 checks a sum that rank 1, which has failed, joins with zeros."""
    raised = []

    def count_ranks(output):
        count = SumOverRanks.apply(output.new_ones(1))
        if count.item() != 2:
            raised.append(KeyError('a rank is missing'))
            raise raised[-1]

    check = faults.Inject('backbone.3.0', range(6), count_ranks)
    failure = faults.Inject('backbone.2.0', {5}, faults.fail_allocation, times=1, rank=1)
    run = train(folder, dict(synced=True), [*ALL_HOOKS, check, failure], iters=6)
    assert [event['ranks'] for event in run.events('oom') if 'ranks' in event] == [[1]]
    assert_like(run, train(folder, dict(synced=True), [], iters=6))
    return len(raised)


def ordinary_error(folder, backward):
    def boom(_):
        raise KeyError('boom')

    hooks = [*ALL_HOOKS, faults.Inject('backbone.2.0', {4}, boom, backward=backward, rank=1)]
    with pytest.raises((KeyError, TrainingStopped)) as raised:
        train(folder, dict(synced=True), hooks, iters=6)
    return repr(raised.value)


def a_rank_dies(folder, module):
    hooks = [*ALL_HOOKS, faults.Inject(module, {4}, lambda _: os._exit(9), rank=1)]
    with pytest.raises(TrainingStopped) as raised:
        train(folder, dict(synced=True), hooks, iters=6)
    return str(raised.value)


def a_rank_is_stuck(folder):
    hooks = [*ALL_HOOKS, faults.Inject('backbone.0.0', {1}, lambda _: time.sleep(999), rank=1)]
    config = dict(env_cfg=dict(dist_cfg=dict(timeout=10)))
    with pytest.raises(TrainingStopped) as raised:
        train(folder, dict(synced=True), hooks, cfg=config)
    return str(raised.value)


def uneven_collectives(folder):
    extra = faults.Inject('head', {1}, lambda _: dist.barrier(), rank=1)
    with pytest.raises(TrainingStopped) as raised:
        train(folder, {}, [*ALL_HOOKS, extra], **window(4))
    return str(raised.value)


def sharded_optimizer_stops_together(folder):
    def settings():
        zero = dict(type='ZeroRedundancyOptimizer', optimizer_type='AdamW', lr=0.01)
        return dict(optim=dict(optimizer=zero))

    bad = dict.fromkeys([sample_of(1, 1), *range(sample_of(4, 0), sample_of(7, 0))], 'nan')
    failure = faults.Inject(
        'backbone.1.0', {2}, faults.fail_allocation, backward=True, times=1, rank=0
    )
    hooks = [dict(type='NaNSkipHook', max_consecutive=3), *ALL_HOOKS[1:], failure]
    run = build(folder, {}, hooks, iters=9, dataset=dict(faults=bad), **settings())
    with pytest.raises(TrainingStopped, match='3 batches in a row'):
        run.runner.train()
    saved = torch.load(f'{run.runner.work_dir}/mmoom_iter_6.pth', weights_only=False)
    reference = train(folder, {}, [faults.Omit({1})], iters=4, **settings())
    assert_like(run, reference)
    assert len(saved['optimizer']['state']) == len(list(run.model.parameters()))
    assert_same(
        {'head.weight': saved['state_dict']['head.weight']},
        {'head.weight': run.model.head.weight.detach()},
    )


def validation_on_one_full_rank(folder):
    limit = 2**20 if dist.get_rank() == 1 else None
    seen = []
    for hooks in (limited_to(limit, 'val'), []):
        run = build(folder, {}, hooks, val=dict(length=15, batch=4, size=64))
        run.runner.val()
        seen.append(getattr(run.runner.val_evaluator.metrics[0], 'seen', []))
        assert bool(run.events('oom', 'split')) == bool(hooks and limit)
    torch.testing.assert_close(*([sample['scores'] for sample in one] for one in seen))
    return [sample['img_id'] for sample in seen[0]]


def leak_on_one_rank(folder):
    def leak(runner):
        if runner.rank == 1:
            vars(runner.model.module.head).setdefault('history', []).append(torch.ones(2**18))

    run = train(folder, {}, [*ALL_HOOKS, Call(after_train_iter=leak)], iters=100, size=8)
    return run.log if dist.get_rank() == 0 else [event['holder'] for event in run.events('leak')]


def refusal(folder, change):
    def with_hook(runner):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        runner.model.register_comm_hook(None, fp16_compress_hook)

    def unwrapped(runner):
        runner.model = runner.model.module

    prepare = Call(before_run=dict(with_hook=with_hook, unwrapped=unwrapped)[change])
    with pytest.raises(TrainingStopped) as raised:
        train(folder, {}, [prepare, *ALL_HOOKS])
    return str(raised.value)


def a_parameter_goes_unused(folder):
    with pytest.raises(RuntimeError) as raised:
        train(folder, dict(branchy=True), ALL_HOOKS, batch=1, dataset=dict(length=8))
    return str(raised.value)


def the_device_is_ruined(folder):
    """Rank 1 fails in backward, and so does everything that it tries afterwards."""

    def ruin(_):
        torch.Tensor.new_zeros = lambda *_: faults.fail_allocation()
        raise KeyError('device-side assert')

    hooks = [*ALL_HOOKS, faults.Inject('backbone.2.0', {4}, ruin, backward=True, rank=1)]
    with pytest.raises(KeyError) as raised:
        train(folder, {}, hooks, iters=6)
    return str(raised.value)


def split_with_a_shared_normaliser(folder, ddp=None, counts=1):
    """In the last iteration, only rank 1's loss gets another form."""
    form = 'a mean too' if dist.get_rank() == 1 else 'shared'
    model = dict(type='Counted', form=form, since=3 * 10)
    optim = dict(window(counts)['optim'], optimizer=dict(type='SGD', lr=0.1))
    settings = dict(batch=5, iters=4, dataset=dict(crowds={12: 9, 21: 6}))
    forwards = counted.Forwards()
    hooks = [*ALL_HOOKS, forwards, faults.AtMost(2)]
    run = train(folder, model, hooks, ddp, optim=copy.deepcopy(optim), **settings)
    stock = train(folder, model, [], ddp, optim=optim, **settings)
    assert_same(run.weights, stock.weights, atol=1e-6)
    return forwards.counts


def a_branch_that_only_an_early_part_takes(folder):
    """`train` checks that the ranks end with the same weights."""
    hooks = [*ALL_HOOKS, faults.AtMost(1)]
    run = train(folder, dict(branchy=True), hooks, dict(find_unused_parameters=True), iters=6)
    assert run.events('oom', 'split')
