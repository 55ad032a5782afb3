"""Run each method under each cap and on a NaN image, and print tables for docs/measurements.md."""

from __future__ import annotations

import gc
import itertools
import math
import sys
import tempfile
import warnings
from argparse import ArgumentParser
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.peers import equals, in_mmengine, other_trainers, split
from benchmarks.peers.task import BATCHES, Task
from benchmarks.step_times import steady_the_cpu
from mmoom.memory.allocation_errors import is_out_of_memory

Method = Callable[[Task], in_mmengine.Trained]
MODELS = ('rtmdet', 'retinanet')
CAPS = (0.8, 0.6, 0.4, 0.25)
METHODS: dict[str, Method] = {
    'mmoom': in_mmengine.with_mmoom,
    'Stock mmengine': in_mmengine.stock,
    'AvoidCUDAOOM': in_mmengine.avoid_cuda_oom,
    'CheckInvalidLossHook': in_mmengine.check_invalid_loss,
    '`with_cp`, by hand': in_mmengine.with_cp,
    '`activation_checkpointing`, by hand': in_mmengine.activation_checkpointing,
    'No backward on a NaN loss, by hand': in_mmengine.skip_by_hand,
    'Accumulation, by hand': in_mmengine.accumulation,
    'Composer': other_trainers.in_composer,
    'Lightning': other_trainers.in_lightning,
    'accelerate': other_trainers.in_accelerate,
}


def weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().double()


class Reference:
    """An uncapped run, which the others are measured against."""

    def __init__(self, task: Task, method: Method) -> None:
        self.task, self._method = task, method
        method(task)  # the first run also pays for kernels' set-up
        self._weights = weights(method(task)[0])
        self._update = (self._weights - weights(task.model())).norm()

    def cell(self, method: Method, **faults: float) -> str:
        task = replace(self.task, **faults)
        gc.collect()
        try:
            model, how = method(task)
        except Exception as error:
            print(f'{method.__name__}, {faults}: {error!r}'[:300], file=sys.stderr)
            return 'out of memory' if is_out_of_memory(error) else type(error).__name__
        distance = float((weights(model) - self._weights).norm() / self._update)
        if not math.isfinite(distance):
            return 'NaN weights'
        if not all(buffer.isfinite().all() for buffer in model.buffers()):
            return 'NaN buffers'
        self._method(stock := replace(self.task))  # timed next to it, since a CPU's speed drifts
        once = max(0.0, task.seconds - BATCHES * task.steady) / stock.steady
        costs = f'{task.peak / stock.peak:.0%}, {task.steady / stock.steady:.2f}x + {once:.0f}'
        return f'**{distance:.3g}**, {costs}' + f' ({how})' * bool(how)


def table(model_name: str, names: list[str], folder: str) -> Iterator[str]:
    uncapped = Reference(Task(model_name, folder), in_mmengine.stock)
    skipping = Reference(Task(model_name, folder), in_mmengine.without_the_poisoned_batch)
    peak, seconds = uncapped.task.peak, uncapped.task.seconds
    yield f'\n{model_name}: uncapped, {peak / 2**20:.0f} MiB and {seconds:.1f} s\n'
    yield f'| Method | {" | ".join(f"Cap at {cap:.0%}" for cap in CAPS)} | NaN image |'
    yield '|---' * (len(CAPS) + 2) + '|'
    for name in names:
        method = METHODS[name]
        if method is in_mmengine.with_cp and not hasattr(uncapped.task.model().backbone, 'with_cp'):
            continue
        cells = [uncapped.cell(method, limit=cap * peak) for cap in CAPS]
        yield f'| {name} | {" | ".join(cells)} | {skipping.cell(method, poisoned=True)} |'


def main() -> None:
    parser = ArgumentParser(prog='python3 -m benchmarks peers', description=__doc__)
    parser.add_argument('words', nargs='*', help='only the methods with one of them in their name')
    parser.add_argument('--model', choices=MODELS, help='only its table')
    parser.add_argument('--split', action='store_true', help='time a split beside accumulation')
    parser.add_argument(
        '--equals', action='store_true', help='time mmoom beside the peers with the same update'
    )
    args = parser.parse_args()
    words = [word.lower() for word in args.words or ['']]
    if not (names := [name for name in METHODS if any(word in name.lower() for word in words)]):
        parser.error(f'no method has {" or ".join(args.words)} in its name')
    torch.set_num_threads(1)
    steady_the_cpu()
    warnings.simplefilter('ignore')
    output = sys.stdout
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        if args.equals or args.split:
            tables = [(equals if args.equals else split).table(folder)]
        else:
            tables = [table(one, names, folder) for one in MODELS if args.model in (None, one)]
        for line in itertools.chain(*tables):
            print(line, file=output, flush=True)


if __name__ == '__main__':
    main()
