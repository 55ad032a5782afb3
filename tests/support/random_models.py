"""Models built from unusual parts, trained by hand and with Guard under random faults."""

import functools
import math
import random
import tempfile
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom import Guard, TrainingStopped
from mmoom.events.file import read_events
from tests.support import devices
from tests.support.faults import average_gradients, fail_allocation
from tests.support.runs import assert_same

WIDTH, STEPS = 8, 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Momentum(nn.Module):
    """A key encoder, updated in forward from call number `start` on."""

    def __init__(self, how, start=0):
        super().__init__()
        self.query, self.key = linear(), linear().requires_grad_(False)
        self.how, self.start = how, start
        self.register_buffer('calls', torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            for q, k in zip(self.query.parameters(), self.key.parameters()):
                if self.calls <= self.start:
                    break
                if self.how == 'rebound':
                    k.data = k.data * 0.5 + q.data * 0.5
                else:
                    (k.data if self.how == 'data' else k).mul_(0.5).add_(q, alpha=0.5)
        return self.query(x) + self.key(x.detach())


class Warmup(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = deque(maxlen=3)

    def forward(self, x):
        self.means.append(x.detach().mean(0))
        return x - torch.stack(list(self.means)).mean(0) / 2


class PlainMean(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.mean = torch.zeros(WIDTH, device=device)

    def forward(self, x):
        return x - self.mean.mul_(0.5).add_(x.detach().mean(0) / 2).clone()


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.python = torch.Generator().manual_seed(1), random.Random(1)

    def forward(self, x):
        noise = torch.rand(x.shape, generator=self.generator, device='cpu').to(x.device)
        return x + noise * self.python.random()


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('largest', torch.ones(()))

    def forward(self, x):
        self.largest.add_(x.detach().abs().max()).div_(2)
        return x / self.largest.clone()


class ScriptedWarmup(nn.Module):
    calls: int

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * float(self.calls % 2 + 1)


class _OddTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() / math.sqrt(len(gradient))


class Custom(nn.Module):
    def forward(self, x):
        return _OddTanh.apply(x)


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, **options)

    def forward(self, x):
        return x + self.table(x.detach().nan_to_num().argmax(1))


PARTS = dict(
    tied=Tied,
    frozen=lambda: linear().requires_grad_(False),
    norm=lambda: nn.BatchNorm1d(WIDTH),
    dropout=lambda: nn.Dropout(0.3),
    spectral=lambda: nn.utils.spectral_norm(linear()),
    momentum=lambda: Momentum('in place'),
    momentum_data=lambda: Momentum('data'),
    momentum_rebound=lambda: Momentum('rebound'),
    late_momentum=lambda: Momentum('in place', start=2),
    late_momentum_data=lambda: Momentum('data', start=2),
    counter=Warmup,
    queue=Queue,
    plain_tensor=lambda: PlainMean(devices.device()),
    generators=OwnNoise,
    observer=lambda: Observer().eval(),
    custom=Custom,
    renormalised=lambda: Lookup(max_norm=1.0),
    sparse=lambda: Lookup(sparse=True),
    scripted_norm=lambda: torch.jit.script(nn.BatchNorm1d(WIDTH)),
    scripted_counter=lambda: torch.jit.script(ScriptedWarmup()),
)
_LATE = ('late_momentum', 'late_momentum_data')


@dataclass
class Scenario:
    """faults: each is (step, rank, kind, block, times)."""

    parts: list
    faults: list
    adam: bool = False
    second_optimizer: bool = False
    accumulate: int = 1

    @classmethod
    def drawn(cls, seed, ranks=1):
        rng = random.Random(seed)
        # The simulated device has no sparse tensors, and DDP sends them in a way of its own.
        names = [
            n for n in PARTS if n != 'sparse' or (ranks == 1 and devices.name() != 'simulated')
        ]
        parts = rng.sample(names, 4)
        kinds = ['forward', 'backward', 'nan', 'nan_gradient']
        faults = [
            (
                step,
                rng.randrange(ranks),
                rng.choice(kinds),
                rng.randrange(4),
                rng.choice([1, 1, 2, 3]),
            )
            for step in rng.sample(range(STEPS), 2)
        ]
        adam = rng.random() < 0.5 and 'sparse' not in parts
        second = rng.random() < 0.4
        return cls(parts, faults, adam, second, 1 if second else rng.choice([1, 2]))

    @property
    def skipped(self):
        return {step for step, _, kind, *_ in self.faults if kind.startswith('nan')}

    @property
    def can_be_undone(self):
        return not set(self.parts) & set(_LATE)


class _Training:
    def __init__(self, scenario):
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(linear(), nn.GELU(), linear(), nn.GELU(), PARTS[name](), nn.Tanh())
            for name in scenario.parts
        ]
        self.model = nn.Sequential(*blocks, linear()).to(devices.device())
        last = list(self.model[-1].parameters()) if scenario.second_optimizer else []
        main = [p for p in self.model.parameters() if all(p is not other for other in last)]
        kind = (
            torch.optim.Adam if scenario.adam else functools.partial(torch.optim.SGD, momentum=0.5)
        )
        self.optimizers = [kind(some, lr=0.05) for some in (main, last) if some]
        generator = torch.Generator().manual_seed(self.rank)
        self.data = torch.randn(STEPS, 16, WIDTH, generator=generator, device='cpu').to(
            devices.device()
        )

    def step_second_optimizer(self):
        for optimizer in self.optimizers[1:]:
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    def state(self):
        found = dict(self.model.state_dict())
        for number, optimizer in enumerate(self.optimizers):
            for index, entry in optimizer.state_dict()['state'].items():
                found.update(
                    {f'{number}.{index}.{k}': torch.as_tensor(v) for k, v in entry.items()}
                )
        return {name: one.to_dense() if one.is_sparse else one for name, one in found.items()}


def by_hand(scenario):
    run, has_gradients = _Training(scenario), False
    for step, batch in enumerate(run.data):
        if step not in scenario.skipped:
            (run.model(batch.clone().mul_(2)).square().mean() / scenario.accumulate).backward()
            has_gradients = True
        if (step + 1) % scenario.accumulate == 0 and has_gradients:
            if dist.is_initialized():
                average_gradients(run.model)
            run.optimizers[0].step()
            run.optimizers[0].zero_grad()
            run.step_second_optimizer()
            has_gradients = False
    return run.state()


def guarded(scenario):
    """The final state, or None after a stop, and the events."""
    run, left = _Training(scenario), {}

    def inject(block, module, args, output):
        kind = next((kind for kind, at in left if at == block and left[kind, at] > 0), None)

        def fail(_):
            left[kind, block] -= 1
            fail_allocation()

        if kind == 'forward':
            fail(None)
        elif kind == 'nan':
            return output * math.nan
        elif kind and output.requires_grad:
            output.register_hook(fail if kind == 'backward' else lambda grad: grad * math.nan)

    for index in range(len(scenario.parts)):
        run.model[index].register_forward_hook(functools.partial(inject, index))
    model = run.model
    if dist.is_initialized():
        model = DistributedDataParallel(model, broadcast_buffers=False)
    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(model, run.optimizers[0], accumulate=scenario.accumulate, log_dir=folder)
        try:
            for step, batch in enumerate(run.data):
                left.clear()
                for at, rank, kind, block, times in scenario.faults:
                    if (at, rank) == (step, run.rank):
                        left[kind, block] = times
                guard.step(lambda rows: model(rows.mul_(2)).square().mean(), batch.clone())
                run.step_second_optimizer()
            state = run.state()
        except TrainingStopped:
            state = None
        return state, [e for file in Path(folder).glob('mmoom/*') for e in read_events(file)]


def check(seed, ranks=1):
    """Assert the contract. Return whether the run was called exact."""
    scenario = Scenario.drawn(seed, ranks)
    # TorchScript's optimiser changes its kernels after a few calls, and a retry is one more.
    with torch.jit.optimized_execution(False), devices.as_default():
        expected, (state, events) = by_hand(scenario), guarded(scenario)
    assert state is not None, (seed, scenario, events[-1])
    assert {e['iter'] - 1 for e in events if e['action'] == 'skip'} == scenario.skipped, (
        seed,
        scenario,
    )
    assert not (scenario.can_be_undone and any(e['kind'] == 'rollback' for e in events)), (
        seed,
        scenario,
        events,
    )
    if not all(event.get('exact', True) for event in events):
        return False
    is_chunked = any(n > 1 for e in events for n in e.get('plan', {}).get('recompute', {}).values())
    try:
        assert_same(state, expected, atol=1e-4 if is_chunked else 0)
    except AssertionError as error:
        raise AssertionError(f'seed {seed}, {scenario}: {error}') from None
    return True


def on_each_rank(folder, seeds):
    return [check(seed, dist.get_world_size()) for seed in seeds]
