"""A plain PyTorch loop, written by hand and with mmoom.Guard."""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom import Guard
from mmoom.memory.tensor_meter import TensorMeter
from tests.support import devices
from tests.support.distributed import SumOverRanks
from tests.support.faults import fail_allocation
from tests.support.runs import assert_same


def make_model(frozen=False):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(8 if index else 3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        for index in range(4)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    return model.train(not frozen).to(devices.device())


def batches(count, bad=(), size=8, seed=0):
    drawn = dict(generator=torch.Generator().manual_seed(seed), device='cpu')
    data = [
        (torch.randn(8, 3, size, size, **drawn), torch.randint(3, (8,), **drawn))
        for _ in range(count)
    ]
    for index in bad:
        data[index][0][1, 0, 0, 0] = float('nan')
    return [tuple(tensor.to(devices.device()) for tensor in batch) for batch in data]


@contextmanager
def limited_to(size):
    """Yields Guard's options. On CUDA, memory_limit would count whole segments, so a meter does."""
    if devices.name() == 'cpu':
        yield dict(memory_limit=size and int(size))
        return
    with TensorMeter(size or math.inf):
        yield {}


def _set_up(frozen, wrap, scaler):
    inner = make_model(frozen)
    model = wrap(inner) if wrap else inner

    def compute_loss(images, labels):
        with torch.autocast(images.device.type, torch.float16) if scaler else nullcontext():
            return F.cross_entropy(model(images), labels)

    return inner, model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), compute_loss


def guarded(data, frozen=False, wrap=None, scaler=None, **options):
    inner, model, optimizer, compute_loss = _set_up(frozen, wrap, scaler)
    guard = Guard(model, optimizer, scaler=scaler, clip_grad_norm=0.5, **options)
    for images, labels in data:
        guard.step(compute_loss, images, labels)
    return inner.state_dict(), guard


def by_hand(data, omit=(), frozen=False, wrap=None, scaler=None, accumulate=1):
    inner, model, optimizer, compute_loss = _set_up(frozen, wrap, scaler)
    for index, (images, labels) in enumerate(data):
        if index not in omit:
            loss = compute_loss(images, labels) / accumulate
            (scaler.scale(loss) if scaler else loss).backward()
        if (index + 1) % accumulate == 0 and inner[-1].bias.grad is not None:
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    return inner.state_dict()


@dataclass
class Scores:
    logits: torch.Tensor


class Synced(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.wrap = nn.ModuleList(nn.Linear(32, 32) for _ in range(8)), wrap

    def forward(self, rows):
        for layer in self.layers:
            rows = layer(rows).tanh()
            rows = rows - SumOverRanks.apply(rows.mean(0)) / dist.get_world_size()
        return self.wrap(rows)


def fails_between_buckets(folder, kind):
    """Rank 1 runs out of memory once, in a model whose buckets are hard to follow."""

    def weights(failures):
        model = Synced(Scores if kind == 'dataclass' else torch.clone).to(devices.device())
        options = dict(bucket_cap_mb=0.008, find_unused_parameters=kind == 'unfrozen')
        ddp = DistributedDataParallel(model, **options)
        model.layers[4:].requires_grad_(kind != 'unfrozen')
        guard = Guard(ddp, torch.optim.SGD(model.parameters(), lr=0.1))

        def compute_loss(rows):
            if rows.sum() == 7 * 64 and failures:
                model.layers[6].register_forward_hook(fail)
            outputs = ddp(rows)
            if kind == 'second_forward':
                with torch.no_grad():
                    ddp(rows)
            return getattr(outputs, 'logits', outputs).square().mean()

        def fail(module, args, output):
            if output.requires_grad and failures and failures.pop():
                fail_allocation() if kind == 'unfrozen' else output.register_hook(fail_allocation)

        for step in range(9):
            if step == 5:
                model.requires_grad_(True)
            rows = torch.full((2, 32), float(step), device=devices.device())
            guard.step(compute_loss, rows + torch.tensor([[-1.0], [1.0]], device=rows.device))
        assert not failures
        return model.state_dict()

    assert_same(weights([1] * dist.get_rank()), weights([]))


def under_ddp(folder):
    """One rank has a NaN at the end of a window, and the other too little memory."""
    rank = dist.get_rank()
    settings = dict(
        wrap=lambda m: DistributedDataParallel(m, broadcast_buffers=False), accumulate=2
    )
    data = batches(6, {3} if rank else (), size=64, seed=rank)
    with limited_to(None if rank else 11 * 2**20) as option, devices.as_default():
        weights, guard = guarded(data, **option, **settings)
    # By hand, each batch is averaged at once, which rounds differently.
    with devices.as_default():
        expected = by_hand(batches(6, size=64, seed=rank), omit={3}, **settings)
    assert_same(weights, expected, atol=1e-6)
    return guard.state_dict()
