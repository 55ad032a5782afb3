"""What the three hooks cost on a healthy step, alone and under DDP.

    python3 -m benchmarks cost [--pairs N] [narrowed] [control] [full] [scaling] [ddp]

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
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch
from mmengine.runner import Runner, set_random_seed

from mmoom.patching import patched
from mmoom.ranks.group import current_peers
from tests.support import distributed, runs
from tests.support.cluster import Cluster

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


def timed_pairs(build: Callable[..., runs.Run], pairs: int, hooks: list[Any]) -> np.ndarray:
    """Seconds for (stock, guarded) steps, with every hook of the iteration."""
    steady_the_cpu()
    settings = dict(iters=WARM_UP + pairs, log_level='ERROR')
    both = [started(build(its_hooks, **settings).runner) for its_hooks in ([], hooks)]
    times = np.zeros((WARM_UP + pairs, 2))
    for index, row in enumerate(times):
        for side in (0, 1) if index % 2 else (1, 0):
            loop = both[side].train_loop
            batch = next(loop.dataloader_iterator)
            set_random_seed(index)
            if both[side].distributed:
                torch.distributed.barrier()
            start = time.perf_counter()
            loop.run_iter(batch)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            row[side] = time.perf_counter() - start
    if not torch.cuda.is_available():  # both sides did the same arithmetic, and nothing was skipped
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
        build = functools.partial(runs.build, model, work_dir=folder, optim=GENTLE, **settings)
        return timed_pairs(build, pairs, hooks)


def on_each_rank(folder: Path, ddp: dict[str, Any], pairs: int) -> np.ndarray:
    settings = dict(ddp=dict(bucket_cap_mb=25, **ddp), optim=GENTLE, **NARROWED)
    build = functools.partial(distributed.build, folder, 'rtmdet', **settings)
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
        yield row_for(f'{name}, 2 x {size} px', alone(name, pairs, batch=2, size=size))


def scaling(pairs: int) -> Iterator[str]:
    for depth in (8, 80):
        yield row_for(f'{depth} blocks', alone('toy', pairs, size=64, changes=dict(depth=depth)))
    times = alone('toy', 10 * pairs, size=64, changes=dict(depth=8))
    yield row_for(f'8 blocks, iterations {9 * pairs} to {10 * pairs}', times[-pairs:])


def ddp(pairs: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(2, Path(folder))
        try:
            for name, options in DDP_OPTIONS.items():
                count = pairs // 2 if options else pairs
                arguments = dict(folder=Path(folder), ddp=options, pairs=count)
                yield row_for(f'rtmdet, 2 ranks, {name}', cluster.run(on_each_rank, **arguments)[0])
            vote = cluster.run(seconds_per_vote, folder=Path(folder))[0]
            yield f'| One vote of 2 ranks | | {vote * 1e3:.2f} ms | | |'
        finally:
            cluster.close()


def main() -> None:
    groups = {group.__name__: group for group in (narrowed, control, full, scaling, ddp)}
    parser = argparse.ArgumentParser(prog='python3 -m benchmarks cost', description=__doc__)
    parser.add_argument('groups', nargs='*', help=f'any of {", ".join(groups)}; all by default')
    parser.add_argument('--pairs', type=int, default=300)
    args = parser.parse_args()
    if set(args.groups) - set(groups) or args.pairs < 2:
        parser.error(f'choose groups from {", ".join(groups)}, and at least 2 pairs')
    torch.set_num_threads(1)
    print('| Model | Stock step | Added | Ratio | Of the totals |\n|---|---|---|---|---|')
    for name in args.groups or groups:
        for row in groups[name](args.pairs):
            print(row, flush=True)


if __name__ == '__main__':
    main()
