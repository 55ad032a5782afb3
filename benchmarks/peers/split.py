"""Time RetinaNet's exact split beside accumulation by hand, at the same cap.

Separate runs differ by more than the two do, so they and an uncapped run take their steps in turn.
"""

from __future__ import annotations

import gc
import time
from dataclasses import replace
from typing import Callable, Iterator

import numpy as np
from mmengine.runner import Runner

from benchmarks.peers import in_mmengine
from benchmarks.peers.task import BATCHES, CudaLikeMeter, Task
from tests.support import runs

_CAP, _EPOCHS = 0.4, 3


def table(folder: str) -> Iterator[str]:
    in_mmengine.stock(uncapped := Task('retinanet', folder))
    capped = replace(uncapped, limit=_CAP * uncapped.peak)
    parts = int(in_mmengine.accumulation(replace(capped))[1].split()[0])
    guarded = capped.runner(runs.ALL_HOOKS)
    sides = [
        _updates(uncapped.runner(), uncapped.limit),
        _updates(capped.runner(parts=parts), capped.limit, parts),
        _updates(guarded, capped.limit),
    ]
    gc.collect()  # or mmoom's search would pay for the earlier runs' garbage
    with in_mmengine.host_apart():
        times = np.array([[update() for update in sides] for _ in range(_EPOCHS * BATCHES)])
    stock, by_hand, split = times[BATCHES:].T
    # The search is the first epoch's time, beyond what as many steady steps take.
    steady = np.median(split / stock)
    first = times[:BATCHES]
    once = (first[:, 2].sum() - steady * first[:, 0].sum()) / np.median(first[:, 0])
    yield f'| RetinaNet at {_CAP:.0%} | Parts | A steady step | Over accumulation | The search |'
    yield '|---' * 5 + '|'
    yield f'| Accumulation by hand | {parts} | {np.median(by_hand / stock):.2f}x | | |'
    figures = f'{steady:.2f}x | {np.median(split / by_hand):.2f} | {once:.0f} steps'
    yield f'| mmoom | {in_mmengine.rescue_of(guarded).split()[0]} | {figures} |'


def _updates(runner: Runner, limit: float, parts: int = 1) -> Callable[[], float]:
    """A function that loads and trains up to the next update, and returns the CPU seconds."""
    meter = CudaLikeMeter(limit)
    runner.optim_wrapper.initialize_count_status(runner.model, 0, _EPOCHS * BATCHES * parts)
    loader = runner.train_dataloader
    batches = ((i, batch) for _ in range(_EPOCHS) for i, batch in enumerate(loader))

    def update() -> float:
        start = time.process_time()
        with meter:
            for _ in range(parts):
                runner.train_loop.run_iter(*next(batches))
        return time.process_time() - start

    return update
