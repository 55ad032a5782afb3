"""The memory and time of each exact plan, as shares of the stock step's.

    python3 -m benchmarks plans [MODEL ...]

Narrowed models run every plan at 8 x 192 px. Full-width ones run their last bit-exact plan and
their last plan, at 640 px. Models whose toolbox is missing are passed over. Memory is the peak
of the live tensors that a step allocates, gradients included. Time is CPU time on one thread.
Each plan's step must end with the stock step's weights and buffers, or the benchmark fails.
"""

from __future__ import annotations

import copy
import importlib.util
import sys
import tempfile
import time

import torch
from mmengine.runner import set_random_seed

from benchmarks.step_times import started, steady_the_cpu
from mmoom.integrations.mmengine.batch_layout import select
from mmoom.memory.tensor_meter import TensorMeter
from mmoom.oom.plan import Blocks, Plan
from mmoom.oom.profile import Profiler
from mmoom.oom.rescues.choose_blocks import Unfit, choose_exact_plans
from mmoom.oom.rescues.recompute import Recomputer
from tests.support import runs, zoo

ROUNDING = 1e-3  # of the step's norm, for plans with chunks
NARROWED = ('rtmdet', 'oriented_rcnn', 'yolov7', 'detr', 'retinanet')
FULL_WIDTH_BATCH = dict(
    rtmdet_tiny=8, retinanet_r50=4, detr_r50=4, yolov7_l=2, oriented_rcnn_swin_t=2
)


class Bench:
    def __init__(self, name: str, folder: str, batch: int, size: int) -> None:
        optim = dict(optimizer=dict(type='SGD', lr=0.1), clip_grad=dict(max_norm=1))
        run = runs.build(
            name, work_dir=folder, batch=batch, size=size, optim=optim, log_level='ERROR'
        )
        self.runner = started(run.runner)
        self.batch_size = batch
        self.data = next(self.runner.train_loop.dataloader_iterator)
        self.recomputer = Recomputer(self.runner.model)
        self.initial = copy.deepcopy(self.runner.model.state_dict())

    def plans(self) -> list[Blocks]:
        model = self.runner.model
        profiler = Profiler(model, 2)
        data = model.data_preprocessor(select(copy.deepcopy(self.data), [0, 1]), True)
        with profiler.recording():
            model(**data, mode='loss')
        return [
            plan.recompute for plan in choose_exact_plans(profiler.root, self.batch_size, Unfit())
        ]

    def step(self, blocks: Blocks) -> float:
        data = copy.deepcopy(self.data)
        self.runner.model.zero_grad(set_to_none=True)
        self.runner.model.load_state_dict(self.initial)
        set_random_seed(0)
        start = time.process_time()
        with self.recomputer.applied(blocks):
            self.runner.model.train_step(data, self.runner.optim_wrapper)
        return time.process_time() - start

    def change(self) -> torch.Tensor:
        """What the last step did to the weights and buffers."""
        now = self.runner.model.state_dict()
        return torch.cat([(now[key].double() - one).flatten() for key, one in self.initial.items()])

    def peak(self, blocks: Blocks) -> int:
        """This run also verifies chunks, and warms the kernels up."""
        with TensorMeter() as meter:  # it counts the copy of the raw batch too
            self.step(blocks)
        return meter.peak


def row(name: str) -> str:
    is_full = name in FULL_WIDTH_BATCH
    batch, size, repeats = (FULL_WIDTH_BATCH[name], 640, 1) if is_full else (8, 192, 5)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(name, folder, batch, size)
        plans = bench.plans()
        if is_full:
            bit_exact = [blocks for blocks in plans if Plan(blocks).is_bit_exact][-1:]
            plans = bit_exact + [blocks for blocks in plans[-1:] if blocks not in bit_exact]
        peaks, stock_change = [bench.peak({})], bench.change()
        assert stock_change.isfinite().all() and stock_change.any()
        for blocks in plans:
            peaks.append(bench.peak(blocks))
            distance = float((bench.change() - stock_change).norm() / stock_change.norm())
            assert distance <= (0 if Plan(blocks).is_bit_exact else ROUNDING), (blocks, distance)
        # In turns, so that a busy moment slows every plan alike.
        turns = [[bench.step(blocks) for blocks in ({}, *plans)] for _ in range(repeats)]
    times = [min(column) for column in zip(*turns)]
    cells = [
        f'{peak / peaks[0]:.0%} at {seconds / times[0]:.2f}'
        + ('' if Plan(blocks).is_bit_exact else ' (chunks)')
        for blocks, peak, seconds in zip(plans, peaks[1:], times[1:])
    ]
    stock = f'{peaks[0] / 2**20:,.0f} MiB, {times[0]:.2f} s'
    return f'| {name}, {batch} x {size} px | {stock} | {", ".join(cells)} |'


def main() -> None:
    steady_the_cpu()
    print('| Model | Stock step | Plans: memory at time |\n|---|---|---|')
    for name in sys.argv[1:] or (*NARROWED, *FULL_WIDTH_BATCH):
        toolbox = {**zoo.MODELS, **zoo.FULL_WIDTH}[name][0]
        if importlib.util.find_spec(toolbox):
            print(row(name), flush=True)


if __name__ == '__main__':
    main()
