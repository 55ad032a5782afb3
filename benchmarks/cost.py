"""What the hooks cost on a healthy step, alone and under DDP.

    python3 -m benchmarks cost [--pairs N] [narrowed] [control] [full] [scaling] [ddp] [votes]
    python3 -m benchmarks --device cuda cost gpu
    python3 -m benchmarks --device simulated cost launches

Two Runners with the same seed, one with all five hooks, take the same batches. Each row is
the median of the pairs' time ratios, with its 95% bootstrap interval. Use an idle machine.
`launches` times nothing: it counts the foreach calls of one step.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS

from benchmarks.step_times import timed_on_one_core, timed_pairs
from mmoom.distributed.group import current_peers
from tests.support import devices, distributed, runs, syncs, zoo
from tests.support.cluster import Cluster
from tests.support.distributed import SumOverRanks

HOOKS = [dict(type='GuardHook')]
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


def alone(model: Any, pairs: int, hooks: list[Any] = HOOKS, **settings: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        settings['optim'] = {**GENTLE, **settings.get('optim', {})}
        build = functools.partial(runs.build, model, work_dir=folder, **settings)
        return timed_pairs(build, pairs, hooks)


def on_each_rank(folder: Path, ddp: dict[str, Any], pairs: int) -> np.ndarray:
    settings = dict(ddp=dict(bucket_cap_mb=25, **ddp), optim=GENTLE, **NARROWED)
    build = functools.partial(distributed.build, folder, 'rtmdet', **settings)
    return timed_pairs(build, pairs, HOOKS)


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
    return timed_pairs(build, pairs, HOOKS)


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
    """Steps this long can't be compared in turn, since the machine's speed drifts too much."""
    for name, size in (('rtmdet_tiny', 640), ('faster_rcnn_r50', 320)):
        build = functools.partial(runs.build, name, batch=2, size=size, optim=GENTLE)
        yield row_for(f'{name}, 2 x {size} px', timed_on_one_core(build, pairs, HOOKS))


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


def launches() -> str:
    counts, weights = [], []
    for hooks in ([], HOOKS):
        counter = syncs.EachIteration(syncs.foreach_calls)
        settings = dict(size=64, iters=4, optim=zoo.rtmdets_optimizer(), log_level='ERROR')
        with tempfile.TemporaryDirectory() as folder:
            run = runs.train('rtmdet_tiny', [*hooks, counter], work_dir=folder, **settings)
        counts.append(counter.counts[-1])
        weights.append(run.weights)
    if devices.name() != 'cuda':  # a GPU's default kernels don't repeat themselves
        runs.assert_same(*weights)
    return f'| RTMDet-tiny, AdamW with its paramwise_cfg | {counts[0]} | {counts[1]} |'


def main() -> None:
    groups = {
        group.__name__: group for group in (narrowed, control, full, scaling, ddp, votes, gpu)
    }
    parser = argparse.ArgumentParser(prog='python3 -m benchmarks cost', description=__doc__)
    parser.add_argument(
        'groups',
        nargs='*',
        help=f'any of {", ".join(groups)} (all but gpu by default), or launches alone',
    )
    parser.add_argument('--pairs', type=int, default=300)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.groups == ['launches']:
        if devices.name() == 'cpu':
            parser.error('a CPU makes no foreach calls by default. Give --device simulated or cuda')
        print('| Foreach calls in a step | Stock | With the hooks |\n|---|---|---|')
        print(launches())
        return
    if set(args.groups) - set(groups) or args.pairs < 2:
        parser.error(f'choose groups from {", ".join(groups)}, and at least 2 pairs')
    chosen = args.groups or [name for name in groups if name != 'gpu']
    if 'full' in chosen and devices.name() == 'cuda':
        parser.error("`full` counts CPU time, so it can't time a GPU. Choose `gpu` instead")
    print('| Model | Stock step | Added | Ratio | Of the totals |\n|---|---|---|---|---|')
    for name in chosen:
        for row in groups[name](args.pairs):
            print(row, flush=True)


if __name__ == '__main__':
    main()
