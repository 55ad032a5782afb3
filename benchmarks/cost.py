"""What the hooks cost on a healthy step, alone and under DDP.

    python3 -m benchmarks cost [--pairs N] [narrowed] [control] [full] [scaling] [ddp] [votes]
    python3 -m benchmarks --device cuda cost gpu

Two Runners with the same seed, one with the hooks, take the same batches in turn. Each row is
the median of the pairs' time ratios, with its 95% bootstrap interval. Use an idle machine.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import platform
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.runner import Runner, set_random_seed

from mmoom.distributed.group import current_peers
from mmoom.utils.patching import patched
from tests.support import devices, distributed, runs
from tests.support.cluster import Cluster
from tests.support.distributed import SumOverRanks

WARM_UP = 12
NARROWED = dict(batch=8, size=192)
# With no warm-up or pretrained weights, a usual rate makes some of the models diverge.
GENTLE = dict(optimizer=dict(type='SGD', lr=1e-5, momentum=0.9, weight_decay=1e-4))
DDP_OPTIONS = {
    'default': {},
    'find_unused_parameters': dict(find_unused_parameters=True),
    'static_graph': dict(static_graph=True),
    'broadcast_buffers': dict(broadcast_buffers=True),
    'gradient_as_bucket_view': dict(gradient_as_bucket_view=True),
}


def started(runner: Runner) -> Runner:
    """Do all that `train` does before its first iteration."""
    loop = runner.train_loop

    def begin() -> None:
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        runner.model.train()

    with patched(loop, 'run', begin):
        runner.train()
    return runner


def steady_the_cpu() -> None:
    """Remove two large and erratic costs that a GPU doesn't have. Both would flatter the hooks."""
    torch.set_flush_denormal(True)  # untrained weights give many denormal numbers
    # glibc otherwise returns each step's tensors to the kernel, and faults them in again.
    if platform.libc_ver()[0] == 'glibc':
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def wait_for_the_device() -> None:
    if devices.name() != 'cpu':
        torch.cuda.synchronize()


def in_turn(pairs: int) -> Iterator[tuple[int, int]]:
    """Each step's pair and side. The sides swap places, so that neither gains by its place."""
    for index in range(pairs):
        for side in (0, 1) if index % 2 else (1, 0):
            yield index, side


def timed_pairs(build: Callable[..., runs.Run], pairs: int, hooks: list[Any]) -> np.ndarray:
    """Seconds for (stock, guarded) steps, with every hook of the iteration."""
    steady_the_cpu()
    devices.use_repeatable_kernels(False)
    settings = dict(iters=WARM_UP + pairs, log_level='ERROR')
    both = []
    for its_hooks in ([], hooks):  # building sets the seed, and starting draws the weights
        run = build(its_hooks, **settings)
        both.append(started(run.runner))
    times = np.zeros((WARM_UP + pairs, 2))
    for index, side in in_turn(len(times)):
        loop = both[side].train_loop
        batch = next(loop.dataloader_iterator)
        set_random_seed(index)
        if both[side].distributed:
            torch.distributed.barrier()
        wait_for_the_device()
        start = time.perf_counter()
        loop.run_iter(batch)
        wait_for_the_device()
        times[index, side] = time.perf_counter() - start
    assert not run.events('non_finite', 'skip') and not any(map(run.events, ('oom', 'divergence')))
    if devices.name() != 'cuda':  # a GPU's default kernels don't repeat themselves
        runs.assert_same(*(runner.model.state_dict() for runner in both))
    return times[WARM_UP:]


def row_for(name: str, times: np.ndarray) -> str:
    ratios = times[:, 1] / times[:, 0]
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    added = np.median(times[:, 1] - times[:, 0])
    return (
        f'| {name} | {np.median(times[:, 0]) * 1e3:.0f} ms | {added * 1e3:.1f} ms | '
        f'{np.median(ratios):.3f} ({low:.3f} to {high:.3f}) | '
        f'{times[:, 1].sum() / times[:, 0].sum():.3f} |'
    )


def alone(model: Any, pairs: int, hooks: list[Any] = runs.ALL_HOOKS, **settings: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        settings['optim'] = {**GENTLE, **settings.get('optim', {})}
        build = functools.partial(runs.build, model, work_dir=folder, **settings)
        return timed_pairs(build, pairs, hooks)


def on_each_rank(folder: Path, ddp: dict[str, Any], pairs: int) -> np.ndarray:
    settings = dict(ddp=dict(bucket_cap_mb=25, **ddp), optim=GENTLE, **NARROWED)
    build = functools.partial(distributed.build, folder, 'rtmdet', **settings)
    return timed_pairs(build, pairs, runs.ALL_HOOKS)


@MODELS.register_module()
class SyncedLayers(BaseModel):
    """As many layers as RTMDet-tiny has SyncBN layers, each with a collective in both passes."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(76))

    def forward(self, **_: Any) -> dict[str, torch.Tensor]:
        rows = torch.randn(64, 256, device=devices.device())
        for layer in self.layers:
            rows = layer(rows)
            rows = rows - SumOverRanks.apply(rows.mean(0)) / torch.distributed.get_world_size()
        return dict(loss=rows.square().mean())


def synced_layers_on_each_rank(folder: Path, ddp: dict[str, Any], pairs: int) -> np.ndarray:
    settings = dict(ddp=dict(bucket_cap_mb=25, **ddp), optim=GENTLE)
    build = functools.partial(distributed.build, folder, dict(type='SyncedLayers'), **settings)
    return timed_pairs(build, pairs, runs.ALL_HOOKS)


def seconds_per_vote(folder: Path) -> float:
    peers, times = current_peers(), []
    for _ in range(2000):
        start = time.perf_counter()
        peers.highest(0)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def narrowed(pairs: int) -> Iterator[str]:
    for name in ('retinanet', 'faster_rcnn', 'rtmdet', 'yolox', 'detr'):
        fixed_size = {'data_preprocessor.batch_augments': None}
        times = alone(name, pairs, changes=fixed_size, **NARROWED)
        yield row_for(f'{name}, narrowed, 8 x 192 px', times)


def control(pairs: int) -> Iterator[str]:
    yield row_for(
        'rtmdet, narrowed, no hooks on either side', alone('rtmdet', pairs, [], **NARROWED)
    )


def full(pairs: int) -> Iterator[str]:
    for name, size in (('rtmdet_tiny', 640), ('faster_rcnn_r50', 320)):
        times = alone(name, pairs, [*runs.ALL_HOOKS, runs.DIVERGENCE], batch=2, size=size)
        yield row_for(f'{name}, 2 x {size} px, with DivergenceHook too', times)


def scaling(pairs: int) -> Iterator[str]:
    for depth in (8, 80):
        yield row_for(f'{depth} blocks', alone('toy', pairs, size=64, changes=dict(depth=depth)))
    times = alone('toy', 10 * pairs, size=64, changes=dict(depth=8))
    yield row_for(f'8 blocks, iterations {9 * pairs} to {10 * pairs}', times[-pairs:])


@contextmanager
def two_ranks() -> Iterator[Callable[..., Any]]:
    """Yields a function that runs another on both ranks, and returns the first rank's result."""
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(2, Path(folder))) as cluster:
        yield lambda job, **arguments: cluster.run(job, folder=Path(folder), **arguments)[0]


def ddp(pairs: int) -> Iterator[str]:
    with two_ranks() as run:
        for name, options in DDP_OPTIONS.items():
            times = run(on_each_rank, ddp=options, pairs=pairs // 2 if options else pairs)
            yield row_for(f'rtmdet, 2 ranks, {name}', times)
        yield f'| One vote of 2 ranks | | {run(seconds_per_vote) * 1e3:.2f} ms | | |'


def votes(pairs: int) -> Iterator[str]:
    with two_ranks() as run:
        for name in ('default', 'find_unused_parameters'):
            times = run(synced_layers_on_each_rank, ddp=DDP_OPTIONS[name], pairs=pairs)
            yield row_for(f'152 collectives, 2 ranks, {name}', times)


def gpu(pairs: int) -> Iterator[str]:
    """Sizes that people train at. They are too slow for a CPU."""
    for name, model, more in (
        ('rtmdet_tiny', 'rtmdet_tiny', {}),
        ('rtmdet_tiny, fp16', 'rtmdet_tiny', dict(optim=dict(type='AmpOptimWrapper'))),
        ('rtmdet_tiny, accumulating 4', 'rtmdet_tiny', dict(optim=dict(accumulative_counts=4))),
        ('rtmdet_tiny, no hooks on either side', 'rtmdet_tiny', dict(hooks=[])),
        ('retinanet_r50', 'retinanet_r50', {}),
    ):
        yield row_for(f'{name}, 8 x 640 px', alone(model, pairs, batch=8, size=640, **more))


def main() -> None:
    groups = {
        group.__name__: group for group in (narrowed, control, full, scaling, ddp, votes, gpu)
    }
    parser = argparse.ArgumentParser(prog='python3 -m benchmarks cost', description=__doc__)
    parser.add_argument(
        'groups', nargs='*', help=f'any of {", ".join(groups)}; all but gpu by default'
    )
    parser.add_argument('--pairs', type=int, default=300)
    args = parser.parse_args()
    if set(args.groups) - set(groups) or args.pairs < 2:
        parser.error(f'choose groups from {", ".join(groups)}, and at least 2 pairs')
    torch.set_num_threads(1)
    print('| Model | Stock step | Added | Ratio | Of the totals |\n|---|---|---|---|---|')
    for name in args.groups or [name for name in groups if name != 'gpu']:
        for row in groups[name](args.pairs):
            print(row, flush=True)


if __name__ == '__main__':
    main()
