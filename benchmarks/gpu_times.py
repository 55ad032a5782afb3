"""What only a card can tell, in a minute each: times beside their goals, and two NCCL ranks.

    python3 -m benchmarks --device cuda gpu_times {healthy,rescues,ranks}

tools/check_gpu.py starts with these. `--device simulated` rehearses them, with no real times.
"""

from __future__ import annotations

import argparse
import io
import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import torch
import torch.distributed as dist

from benchmarks import cost, gpu_memory
from mmoom import TrainingStopped
from mmoom.memory.link_speed import measure_speeds
from tests.support import devices, distributed, zoo
from tests.support.cluster import Cluster

CANNOT_RUN = 77  # the exit status if this machine can't start two ranks
_PATIENCE = 45  # seconds


class Size(NamedTuple):
    model: str
    batch: int
    side: int
    pairs: int
    iters: int


ON_A_GPU = Size('rtmdet_tiny', batch=8, side=640, pairs=40, iters=6)
SIMULATED = Size('rtmdet', batch=8, side=192, pairs=2, iters=2)
# Shares of the stock run's memory, with a goal for the time. The last needs offloading.
GOALS = {0.33: '1.12, as MONeT reports', 0.6: '', 0.22: ''}

_FAULTS = {
    "A healthy run ends with the stock run's weights": (distributed.healthy, {}),
    'Both ranks skip a NaN on one': (distributed.nan_on_one_rank, {}),
    'Both ranks retry when one runs out of memory in backward': (
        distributed.out_of_memory_on_one_rank,
        dict(module='backbone.2.0', backward=True),
    ),
}


def healthy(size: Size) -> Iterator[str]:
    yield '| Model | Stock step | Added | Ratio | Of the totals | Goal |\n' + '|---' * 6 + '|'
    settings = dict(batch=size.batch, size=size.side, optim=zoo.rtmdets_optimizer())
    settings['optim']['optimizer']['lr'] = cost.GENTLE['optimizer']['lr']
    times = cost.alone(size.model, size.pairs, **settings)
    yield cost.row_for(f'{_label(size)}, its own AdamW', times) + ' 1.01 |'


def rescues(size: Size) -> Iterator[str]:
    def measure(limit: int | None) -> gpu_memory.Result:
        return gpu_memory.measure(size.model, size.batch, size.side, limit, False, size.iters)

    if speeds := measure_speeds(devices.device(), room=2**27):
        link, within = 2 * speeds.round_trip / 1e9, speeds.on_device / 1e9
        yield f'Copies: {link:.1f} GB/s to and from the host, {within:.0f} GB/s within the device'
    stock = measure(None)
    yield f'{_label(size)}: {stock.reserved / 2**20:,.0f} MiB, {stock.seconds * 1e3:.0f} ms\n'
    yield '| Memory | Rescue | Time | Goal | Flushes in the last step |\n' + '|---' * 5 + '|'
    for share, goal in GOALS.items():
        try:
            result = measure(int(share * stock.reserved))
        except TrainingStopped:
            yield f'| {share:.0%} | stopped | | {goal} | |'
            continue
        slowdown = result.seconds / stock.seconds
        yield f'| {share:.0%} | {result.rescue} | {slowdown:.2f} | {goal} | {result.flushes} |'


def ranks(size: Size) -> Iterator[str]:
    is_shared = torch.cuda.device_count() < 2
    if is_shared and devices.name() == 'cuda':
        yield (
            'There is one card. NCCL refuses two ranks on one card of one host, so each gets an '
            'NCCL_HOSTID of its own, and they talk over loopback sockets. That tests the order of '
            'the collectives, but not their time, NVLink or shared memory.'
        )
    with tempfile.TemporaryDirectory() as name, closing(Cluster(2, Path(name), _PATIENCE)) as both:
        try:
            backend, _ = both.run(_first_collective)
        except AssertionError as error:
            yield f'Two ranks could not add two numbers, before any of mmoom ran: {error}'
            if is_shared:
                yield 'For two processes to share the card, its compute mode must be Default.'
            yield 'With NCCL_DEBUG=INFO, NCCL says more.'
            sys.exit(CANNOT_RUN)
        yield f'Two ranks run on {backend}, with SyncBatchNorm.'
        for what, (job, arguments) in _FAULTS.items():
            both.run(_quietly, job=job, folder=Path(name), model=dict(sync_bn=True), **arguments)
            yield f'{what}: passed'
        if not is_shared:
            times, _ = both.run(cost.on_each_rank, folder=Path(name), ddp={}, pairs=size.pairs // 2)
            yield '\n| Model | Stock step | Added | Ratio | Of the totals |\n' + '|---' * 5 + '|'
            yield cost.row_for('rtmdet, narrowed, on two cards', times)


def _first_collective() -> str:
    total = torch.ones(1, device=devices.device())
    dist.all_reduce(total)
    assert total.item() == 2
    return dist.get_backend()


def _quietly(job: Callable[..., None], **arguments: Any) -> None:
    """Without the Runner's log, which would bury the results."""
    with redirect_stdout(io.StringIO()):
        job(**arguments)


def _label(size: Size) -> str:
    return f'{size.model}, {size.batch} x {size.side} px'


def main() -> None:
    parts = {part.__name__: part for part in (healthy, rescues, ranks)}
    parser = argparse.ArgumentParser(prog='python3 -m benchmarks gpu_times', description=__doc__)
    parser.add_argument('part', choices=parts)
    part, size = parts[parser.parse_args().part], ON_A_GPU
    if devices.name() == 'cpu':
        parser.error('this needs --device cuda, or simulated')
    if devices.name() == 'simulated':
        from tests.support.simulated_cuda import memory

        size, memory.unit = SIMULATED, 2**15  # the segments shrink with the model
        print("A rehearsal on the simulated device. These are no GPU's times.\n")
    for line in part(size):
        print(line, flush=True)


if __name__ == '__main__':
    main()
