"""A loop over a model that `fully_shard` has sharded, written by hand and with mmoom.Guard.

Its jobs run on every rank. Only the last rank has the faults.
"""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from mmoom import Guard, TrainingStopped
from mmoom.distributed import traffic
from mmoom.distributed.group import current_peers
from mmoom.distributed.peers import Replicas
from mmoom.events.file import read_events
from mmoom.leaks import references
from mmoom.memory.tensor_meter import TensorMeter
from mmoom.oom.exact_plans import ExactPlans
from mmoom.oom.plan import Plan
from mmoom.step.transaction import Transaction
from mmoom.utils.tensors import bytes_of
from mmoom.utils.torch_private import local_shard
from tests.support import devices
from tests.support.allocations import FailsOnce
from tests.support.faults import fail_allocation

WINDOW = 3
needs_fsdp2 = [
    pytest.mark.skipif(torch.__version__ < '2.13', reason='mmoom guards FSDP2 from torch 2.13'),
    pytest.mark.only_on('cpu', 'cuda', reason="the simulated device doesn't run FSDP"),
]


@dataclass(frozen=True)
class Setup:
    """`holds_back`: FSDP's setter that is given False in a window's earlier batches."""

    reshard: Any = None
    holds_back: tuple = ()
    half: bool = False
    offload: bool = False
    replicas: int = 1
    prefetch: bool = False
    checkpointed: bool = False
    teacher: bool = False
    validates: bool = False
    keeps_zeros: bool = False
    has_root: bool = True
    noise: bool = True
    options: dict = field(default_factory=dict)


NO_SYNC = ('set_requires_gradient_sync',)
SETUPS = dict(
    plain=Setup(),
    no_sync=Setup(holds_back=NO_SYNC, validates=True, keeps_zeros=True),
    stays_gathered=Setup(
        reshard=False,
        holds_back=(*NO_SYNC, 'set_reshard_after_backward', 'set_is_last_backward'),
        teacher=True,
    ),
    bfloat16=Setup(reshard=True, half=True, holds_back=NO_SYNC, prefetch=True),
    offloaded=Setup(offload=True, checkpointed=True),
    no_root=Setup(has_root=False, holds_back=NO_SYNC),
    replicated=Setup(replicas=2, holds_back=('set_requires_all_reduce',)),
    resharded_to_fewer=Setup(reshard=2, validates=True),
)


class Block(nn.Module):
    """Seven rows make uneven shards, and `gain` has one, so its other shards are empty."""

    def __init__(self, setup):
        super().__init__()
        self.up, self.down = nn.Linear(8, 7), nn.Linear(7, 8)
        self.norm = nn.BatchNorm1d(7) if setup.noise and not setup.half else nn.LayerNorm(7)
        self.act, self.drop = nn.GELU(), nn.Dropout(0.2 * setup.noise)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.gain * self.down(self.drop(self.act(self.norm(self.up(x)))))


class Net(nn.Module):
    """The first and last weights are tied, and one block is partly frozen."""

    def __init__(self, setup):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.blocks = nn.Sequential(*(Block(setup) for _ in range(3)))
        self.head.weight = self.stem.weight if setup.has_root else self.head.weight
        self.blocks[0].up.requires_grad_(False)
        self.checkpointed = setup.checkpointed

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks if self.checkpointed else [self.blocks]:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x)


_MESHES = {}


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    if shape not in _MESHES:
        names = ('replicate', 'shard')[-len(shape) :]
        _MESHES[shape] = init_device_mesh(devices.device().type, shape, mesh_dim_names=names)
    return _MESHES[shape]


def shard(model, setup):
    from torch.distributed import fsdp

    size, replicas = dist.get_world_size(), setup.replicas
    options = dict(mesh=mesh_of(replicas, size // replicas) if replicas > 1 else mesh_of(size))
    if setup.half:
        options['mp_policy'] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if setup.offload:
        options['offload_policy'] = fsdp.CPUOffloadPolicy(pin_memory=devices.name() == 'cuda')
    for module in [*model.blocks, *([model] if setup.has_root else [model.stem, model.head])]:
        fsdp.fully_shard(module, reshard_after_forward=setup.reshard, **options)
    for earlier, later in zip(model.blocks, model.blocks[1:]) if setup.prefetch else ():
        earlier.set_modules_to_forward_prefetch([later])
        later.set_modules_to_backward_prefetch([earlier])
    return model


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


class Loop:
    """`fault` names what goes wrong in the present batch. An allocation fails so many `times`."""

    def __init__(self, setup, folder=None, rows=4, window=WINDOW, lr=0.05):
        torch.manual_seed(0)
        self.setup, self.folder, self.rows, self.window = setup, folder, rows, window
        model = Net(setup).to(devices.device())
        self.teacher = shard(copy.deepcopy(model).eval(), setup) if setup.teacher else None
        self.model = shard(model, setup)
        self.optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
        if setup.keeps_zeros:
            zero_grad = self.optimizer.zero_grad
            self.optimizer.zero_grad = lambda: zero_grad(set_to_none=False)
        self.fault, self.times, self.skipped = None, 0, []
        for name, module in dict(block=model.blocks[1].act, stem=model.stem).items():
            module.register_forward_hook(lambda _, __, output, name=name: self._pass(name, output))
        if setup.teacher:
            self.teacher.blocks[1].act.register_forward_hook(lambda *_: self._fail('teacher'))
        self.guard = folder and Guard(
            model, self.optimizer, accumulate=window, clip_grad_norm=0.5, log_dir=folder,
            **setup.options,
        )  # fmt: skip
        torch.manual_seed(1 + dist.get_rank())

    def _fail(self, place):
        if self.fault == f'bug in {place}':
            raise KeyError('boxes')
        if self.fault == place and self.times:
            self.times -= 1
            fail_allocation()

    def _pass(self, name, output):
        self._fail(f'{name} forward')
        if output.requires_grad:
            output.register_hook(lambda _: self._fail(f'{name} backward'))
            if name == 'stem' and self.fault == 'nan gradient':  # only in the first rank's shard
                first = torch.zeros(1, dtype=torch.int64, device=output.device)
                output.register_hook(lambda gradient: gradient.index_fill(1, first, math.nan))

    def compute_loss(self, inputs, targets):
        self._fail('start')
        if self.teacher is not None:
            with torch.no_grad():
                targets = targets + self.teacher(inputs)
        outputs = self.model(inputs).float()
        self._fail('loss')
        if self.fault == 'checks' and not outputs.isfinite().all():
            raise ValueError('the outputs must be finite')
        return F.mse_loss(outputs, targets)

    def batch(self, index):
        generator = torch.Generator().manual_seed(100 * index + dist.get_rank())
        inputs = torch.randn(self.rows, 8, generator=generator).to(devices.device())
        return inputs, inputs.flip(1).tanh()

    def prepare(self, syncs):
        if self.setup.validates:
            with torch.no_grad():
                self.model.eval()(self.batch(0)[0])
            self.model.train()
        for module in self.model.modules():
            for name in self.setup.holds_back:
                getattr(module, name, lambda _: None)(syncs)

    def step(self, index, fault=None, times=1, batch=None):
        self.fault = None
        self.prepare(syncs=(index + 1) % self.window == 0)
        self.fault, self.times = fault if is_last_rank() else None, times
        inputs, targets = batch or self.batch(index)
        if self.fault == 'nan':
            inputs[1, 0] = math.nan
        self.guard.step(self.compute_loss, inputs, targets)
        self.skipped += [index] * self.guard.skipped

    def stock(self, count, without=()):
        for start in range(0, count, self.window):
            kept = [index for index in range(start, start + self.window) if index not in without]
            for index in kept:
                self.prepare(syncs=index == kept[-1])
                (self.compute_loss(*self.batch(index)) / self.window).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.state()

    def state(self):
        momenta = [one['momentum_buffer'] for one in self.optimizer.state.values()]
        tensors = [*self.model.state_dict().values(), *momenta]
        return torch.cat([local_shard(one).detach().cpu().flatten().float() for one in tensors])

    def events(self, kind=None):
        """This rank's, of one kind or of all that report a fault."""
        path = self.folder / 'mmoom' / f'events_rank{dist.get_rank()}.jsonl'
        kinds = [kind] if kind else ['oom', 'non_finite', 'divergence', 'data', 'rollback']
        return [event for event in read_events(path) if event['kind'] in kinds]

    def actions(self, kind=None):
        return [event['action'] for event in self.events(kind)]


def healthy(folder, setup):
    """It also makes the same collectives, so what a window keeps gathered stays so."""
    loop, made, usual = Loop(SETUPS[setup], folder), [], []
    with traffic.recorded(current_peers(), made):
        for index in range(2 * WINDOW):
            loop.step(index)
    state, reference = loop.state(), Loop(SETUPS[setup])
    with traffic.recorded(current_peers(), usual):
        assert torch.equal(state, reference.stock(2 * WINDOW))
    assert made == usual and loop.actions() == []


def faults_in_every_phase(folder, setup):
    """They fall on a window's first, middle and last batches."""
    setup = SETUPS[setup]
    faults = [
        *('block backward', 'stem backward', 'block backward'),
        *('start', 'nan gradient', 'block forward'),
        *('loss', 'teacher' if setup.teacher else 'stem forward', 'nan'),
        *(None, 'block backward', 'nan gradient'),
    ]
    loop = Loop(setup, folder)
    for index, fault in enumerate(faults):
        loop.step(index, fault)
        assert not (loop.fault and loop.times) or 'nan' in fault, f'{fault} was not reached'
    assert loop.skipped == [4, 8, 11]
    assert torch.equal(loop.state(), Loop(setup).stock(len(faults), without=loop.skipped))
    assert loop.actions('rollback') == []


class FailsBeforeTheUpdate(FailsOnce):
    """An update can't be retried, so it stops counting there. A collective allocates nothing."""

    is_armed = True

    def dispatch(self, operator, args, kwargs):
        if self.is_armed and operator.namespace != 'c10d':
            return super().dispatch(operator, args, kwargs)
        return operator(*args, **kwargs)


def each_allocation_fails_once(folder, setup, during, stride):
    """Also FSDP's own, between its collectives. Returns how many the step has."""
    setup = SETUPS[setup]
    expected = Loop(setup).stock(WINDOW)

    def run(mode):
        loop = Loop(setup, folder)
        disarm = mock.Mock(side_effect=lambda: setattr(mode, 'is_armed', False))
        for index in range(WINDOW):
            loop.prepare(syncs=index == WINDOW - 1)
            batch = loop.batch(index)
            if index != during or not is_last_rank():
                loop.guard.step(loop.compute_loss, *batch)
                continue
            with mock.patch.object(Replicas, 'approve', disarm), mode:
                loop.guard.step(loop.compute_loss, *batch)
        return loop.state()

    run(counting := FailsBeforeTheUpdate(0))
    count = max(current_peers().gather(counting.count))
    for number in range(1, count + 1, stride):
        assert torch.equal(run(FailsBeforeTheUpdate(number)), expected), f'allocation {number}'
    return count


def a_plan_is_exact(folder, setup, blocks, on_device):
    """A block that is recomputed may be a sharded module, lie in one, or hold several."""
    setup, plan = SETUPS[setup], Plan(dict.fromkeys(blocks, 1), depth=1, on_device=on_device)
    loop = Loop(setup, folder, rows=256)
    with mock.patch.object(ExactPlans, 'candidates', lambda *_: [Plan(), plan]):
        for index in range(WINDOW):
            loop.step(index, None if index else 'block backward')
    assert loop.guard.state_dict()['plans']['counters'].popitem()[1] == WINDOW
    assert torch.equal(loop.state(), Loop(setup, rows=256).stock(WINDOW))


def a_full_rank_is_rescued(folder, setup, share, action):
    """`share`: of the activations' memory, what the last rank has."""
    quiet = replace(SETUPS[setup], noise=action != 'split')
    with TensorMeter() as meter:
        expected = Loop(quiet, rows=512).stock(2 * WINDOW)
    options = dict(memory_limit=int(meter.peak * share)) if is_last_rank() else {}
    loop = Loop(replace(quiet, options=options), folder, rows=512)
    for index in range(2 * WINDOW):
        loop.step(index)
    assert action in loop.actions('oom'), loop.actions()
    if action == 'split':
        torch.testing.assert_close(loop.state(), expected, rtol=1e-4, atol=1e-6)
    else:
        assert torch.equal(loop.state(), expected)


def a_bad_sample_is_left_out(folder):
    loop = Loop(Setup(holds_back=NO_SYNC, noise=False), folder)
    for index in range(9):
        loop.step(index, 'nan' if index % 2 else None)
    assert loop.skipped == [1, 3, 5] and loop.state().isfinite().all()
    (event,) = loop.events('data')
    return [(sample['rank'], sample['file']) for sample in event['samples']]


def an_error_from_a_nan_is_a_skip(folder):
    loop = Loop(Setup(), folder)
    for index in range(WINDOW):
        inputs, targets = loop.batch(index)
        inputs[1, 0] = math.nan if index == 1 and is_last_rank() else inputs[1, 0]
        loop.step(index, 'checks', batch=(inputs, targets))
    assert torch.equal(loop.state(), Loop(Setup()).stock(WINDOW, without=[1]))


def the_loop_goes_on_after_a_bug(folder):
    setup = SETUPS['no_sync']
    loop = Loop(setup, folder)
    loop.step(0)
    with pytest.raises(KeyError if is_last_rank() else TrainingStopped, match='boxes'):
        loop.step(1, 'bug in block backward')
    for index in (1, 2):
        loop.step(index)
    assert torch.equal(loop.state(), Loop(setup).stock(WINDOW))


def a_harmless_spike_trains(folder):
    """Its trial makes an update in the middle of a window, and undoes it."""
    setup = replace(SETUPS['no_sync'], options=dict(divergence=True))

    def batch(loop, index, usual=Loop.batch):
        inputs, targets = usual(loop, index)
        return inputs, targets + 100 * (index == 13 and is_last_rank())

    updates = mock.patch.object(
        Transaction, 'update', autospec=True, side_effect=Transaction.update
    )
    with mock.patch.object(Loop, 'batch', batch), updates as tried:
        loop = Loop(setup, folder)
        for index in range(18):
            loop.step(index)
        assert tried.call_count == 1 and not loop.skipped
        assert torch.equal(loop.state(), Loop(setup).stock(18))


def one_ruined_shard_is_rewound(folder):
    loop = Loop(replace(SETUPS['no_sync'], options=dict(divergence=True)), folder)
    states = []

    def ruin(*_):
        if len(states) == 63 and is_last_rank():
            local_shard(loop.optimizer.param_groups[0]['params'][0]).data.fill_(math.nan)

    loop.optimizer.register_step_post_hook(ruin)
    for index in range(64):
        states.append(loop.state())
        loop.step(index)
    (rewind,) = loop.events('divergence')
    assert rewind['action'] == 'rewind' and 'became non-finite' in rewind['message']
    assert rewind['to'] > 1 and torch.equal(loop.state(), states[rewind['to'] - 1])


def the_scaler_drops_an_update_on_all_ranks(folder):
    """Only the first rank's shard overflows."""

    def train(is_guarded):
        scaler = torch.amp.GradScaler(devices.device().type, init_scale=2.0**20)
        loop = Loop(Setup(options=dict(scaler=scaler)), is_guarded and folder, window=1)

        def overflow(_, __, output):
            def change(gradient):
                gradient = gradient.clone()
                gradient[:, 0] = (gradient[:, 0] * 4).half()
                return gradient

            if output.requires_grad:
                output.register_hook(change)

        loop.model.stem.register_forward_hook(overflow)
        for index in range(6):
            if is_guarded:
                loop.step(index)
                continue
            scaler.scale(loop.compute_loss(*loop.batch(index))).backward()
            scaler.unscale_(loop.optimizer)
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.5)
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
        return loop.state(), scaler.get_scale()

    (state, scale), (expected, expected_scale) = train(True), train(False)
    assert 2**14 < scale == expected_scale < 2**20 and torch.equal(state, expected)


def shards_are_counted_and_checked(folder):
    """Returns this rank's bytes, as a budget and as the search for a leak count them."""
    model = shard(Net(Setup()).to(devices.device()), Setup())
    weight = model.blocks[0].down.weight
    sizes = bytes_of(weight), references.storage(weight)[1]
    local_shard(weight).data.fill_(math.nan if is_last_rank() else 0)
    with pytest.raises(TrainingStopped, match=r'blocks\.0\.down\.weight are non-finite'):
        Guard(model, torch.optim.SGD(model.parameters(), 0.1))
    return sizes


def fsdps_own_set_up_runs_out_of_memory(folder):
    """The first forward pads and pins the shards, and FSDP never does that twice."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    loop, calls, pad = Loop(SETUPS['bfloat16'], folder), [], FSDPParam.reset_sharded_param

    def failing_once(parameter):
        calls.append(parameter)
        return fail_allocation() if len(calls) == 9 and is_last_rank() else pad(parameter)

    with mock.patch.object(FSDPParam, 'reset_sharded_param', failing_once):
        for index in range(WINDOW):
            loop.step(index)
    assert loop.actions('oom') and torch.equal(loop.state(), Loop(loop.setup).stock(WINDOW))


def a_sharded_teachers_update_is_undone(folder):
    """The step itself moves the teacher's shards, and keeps a view of a gathered weight."""

    def train(is_guarded):
        loop = Loop(Setup(teacher=True), is_guarded and folder)
        usual, block = loop.compute_loss, loop.model.blocks[0]
        block.down.register_forward_hook(lambda m, *_: setattr(m, 'rows', m.weight.detach()[:2]))

        def compute_loss(*batch):
            with torch.no_grad():
                loop.teacher.blocks[0].down.weight.lerp_(block.down.weight, 0.5)
            return usual(*batch)

        loop.compute_loss = compute_loss
        if not is_guarded:
            return loop.stock(9), []
        for index in range(9):
            loop.step(index, 'block backward' if index in (0, 7) else None)
        return loop.state(), loop.actions('rollback')

    (state, traces), (expected, _) = train(True), train(False)
    assert torch.equal(state, expected) and traces == []


def ranks_use_different_parameters(folder, sends_zeros):
    loop = Loop(Setup(), folder)
    loop.model.set_reduce_scatter_unused_params(sends_zeros)
    if is_last_rank():
        loop.model.blocks[1].up.forward = lambda x: x[:, :7]
    try:
        for index in range(WINDOW):
            loop.step(index, 'block backward')
    except TrainingStopped as stop:
        return str(stop)
    return None


def a_transport_of_its_own_has_votes(folder):
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    class Unseen(DefaultAllGather):
        gather = dist.ProcessGroup._allgather_base

        def __call__(self, output_tensor, input_tensor, group, async_op=False):
            Unseen.gather(group, output_tensor, input_tensor).wait()

    loop = Loop(Setup(), folder)
    loop.model.blocks[2].set_custom_all_gather(Unseen())
    for index in range(WINDOW):
        loop.step(index, 'block forward')
    assert torch.equal(loop.state(), Loop(Setup()).stock(WINDOW))


def votes_in_a_healthy_step(folder):
    loop, peers = Loop(Setup(), folder), current_peers()
    loop.step(0)
    with mock.patch.object(peers, 'highest', wraps=peers.highest) as vote:
        loop.step(1)
    return vote.call_count


def refusal(folder, kind):
    from torch.distributed import fsdp
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model, size = nn.Linear(8, 8).to(devices.device()), dist.get_world_size()
    grid = mesh_of(1, size)
    if kind == 'FSDP1':
        model = fsdp.FullyShardedDataParallel(model, device_id=model.weight.device)
    elif kind.startswith('tensor'):
        parallelize_module(model, grid['shard'], ColwiseParallel())
        if kind != 'tensor':
            fsdp.fully_shard(model, mesh=grid['replicate'])
    elif kind == 'pipeline':
        fsdp.fully_shard(model, mesh=grid['replicate'])
    else:
        fsdp.fully_shard(model, mesh=mesh_of(size))
    if kind == 'with DDP':
        model = nn.Sequential(model, DistributedDataParallel(nn.Linear(8, 8).to(devices.device())))
    with mock.patch.object(FSDPState, '_reset_iter_state'), pytest.raises(TrainingStopped) as stop:
        if kind == 'another torch':
            del FSDPState._reset_iter_state
        Guard(model, torch.optim.SGD(model.parameters(), 0.1))
    return str(stop.value)
