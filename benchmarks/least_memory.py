"""The least memory with the uncapped run's weights, on the simulated device.

    python3 -m benchmarks --device simulated least_memory [--alone] [WORD ...]

With words, only the rows whose name has one of them. A card holds what stays between steps, and a
share of what the stock step allocates on top. Each row tries its shares from the smallest up.
Copies are slow, and a race between streams is an error. Flushes of the cache are the mean from the
third step on. With --alone, there is no table for two ranks.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mmoom import TrainingStopped
from mmoom.oom.rescues.offload import Offloader
from mmoom.utils.patching import patched
from tests.support import card, distributed, faults, runs
from tests.support.cluster import Cluster
from tests.support.simulated_cuda import memory, slow_copies


class Row(NamedTuple):
    model: str
    side: int
    shares: tuple[float, ...]
    fragments: bool = False
    iters: int = 3
    boxes: int = 0


ROWS = {
    'RTMDet, narrowed, 192 px': Row('rtmdet', 192, (0.17, 0.2)),
    'The same, with fragmentation': Row('rtmdet', 192, (0.2, 0.23), fragments=True, iters=8),
    'YOLOX, narrowed, 192 px': Row('yolox', 192, (0.2, 0.22)),
    'RTMDet-tiny, full width, 640 px': Row('rtmdet_tiny', 640, (0.12, 0.15), iters=2),
    'RTMDet, narrowed, at 40%': Row('rtmdet', 192, (0.4,), iters=12),
    'RetinaNet, 600 boxes in one image': Row('retinanet', 192, (1.3,), boxes=600),
    'RTMDet, 600 boxes in one image': Row('rtmdet', 192, (1.3,), boxes=600),
}
# The segments shrink with the model: narrowed RTMDet takes a 32nd of RTMDet-tiny's memory.
_UNIT = 2**20 // 32


def train(folder: Path, row: Row, hooks: list[Any], crowded: bool = True) -> runs.Run:
    card.clear()
    settings: dict[str, Any] = dict(batch=8, size=row.side, iters=row.iters, log_level='ERROR')
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if row.boxes and crowded:
        settings['dataset'] = dict(crowds={8 * ranks + ranks - 1: row.boxes})
    if row.model == 'yolox':
        settings['changes'] = {'data_preprocessor.batch_augments': None}
    if ranks > 1:
        return distributed.train(folder, row.model, hooks, dict(bucket_cap_mb=25), **settings)
    return runs.train(row.model, hooks, work_dir=folder, **settings)


def stock_memory(folder: Path, row: Row) -> tuple[int, int, dict[str, torch.Tensor]]:
    """The bytes between steps, those that a step adds, and the weights at the end."""
    steps = faults.Peaks()
    weights = card.on_host(train(folder, row, [steps], crowded=False).weights)
    if row.boxes:
        weights = card.on_host(train(folder, row, []).weights)
    return steps.between, steps.peak - steps.between, weights


@slow_copies()
def measure(folder: Path, name: str) -> str:
    row, moved = ROWS[name], [0]
    applied, flushes = Offloader.applied, []
    counter = runs.Call(after_train_iter=lambda _: flushes.append(card.flushes()))

    def note_moved(offloader: Offloader, allowance: int) -> ExitStack:
        stack = ExitStack()
        stack.callback(lambda: moved.append(offloader.moved))
        stack.enter_context(applied(offloader, allowance))
        return stack

    memory.fragments, memory.unit = row.fragments, _UNIT
    between, added, expected = stock_memory(folder, row)
    for share in row.shares:
        failures = card.failed_allocations()
        flushes.clear()
        try:
            with card.of_size(between + share * added), patched(Offloader, 'applied', note_moved):
                run = train(folder, row, [runs.EXACT, counter])
        except TrainingStopped:
            continue
        runs.assert_same(card.on_host(run.weights), expected)
        failures = card.failed_allocations() - failures
        actions = [event['action'] for event in run.events('oom') if 'exact' in event]
        rescues = ', '.join(dict.fromkeys(actions))
        later = f'{(flushes[-1] - flushes[1]) / (row.iters - 2):.1f}' if row.iters > 2 else ''
        figures = f'{share:.0%} | {rescues} | {moved[-1] / added:.0%} | {failures} | {later}'
        return f'| {name} | {added / 2**20:,.0f} MiB | {figures} |'
    return f'| {name} | {added / 2**20:,.0f} MiB | FAILED at {row.shares[-1]:.0%} | | | | |'


def main(arguments: list[str]) -> int:
    words = [word for word in arguments if word != '--alone']
    titles = ['One rank'] if '--alone' in arguments else ['One rank', 'Two ranks']
    names = [name for name in ROWS if any(word in name for word in words or [''])]
    header = '| Stock step | Least share | Rescue | Moved to the host | Failed allocations |'
    header += ' Flushes a step |'
    lines = []
    for ranks, title in enumerate(titles, 1):
        print(f'\n| {title} {header}\n{"|---" * 7}|')
        for name in names:  # in new processes, since a card can't change its kind of allocator
            with tempfile.TemporaryDirectory() as folder, closing(
                Cluster(ranks, Path(folder), 3600)
            ) as cluster:
                lines.append(cluster.run(measure, folder=Path(folder), name=name)[-1])
            print(lines[-1], flush=True)
    return int(any('FAILED' in line for line in lines))


if __name__ == '__main__':
    sys.exit(main(sys.argv[1:]))
