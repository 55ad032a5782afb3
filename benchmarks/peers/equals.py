"""Time mmoom beside each peer that gives the same update.

Separate runs differ by more than these methods do, so the two take their steps in turn.
"""

from __future__ import annotations

import copy
import time
from dataclasses import replace
from typing import Callable, Iterator

import numpy as np
from mmengine.runner import Runner

from benchmarks.cost import row_for
from benchmarks.peers import in_mmengine
from benchmarks.peers.task import BATCH, CudaLikeMeter, Task
from benchmarks.step_times import in_turn
from tests.support import runs

_EPOCHS = 30


def table(folder: str) -> Iterator[str]:
    yield "| Case, and the peer | The peer's step | Added | Ratio | Of the totals |"
    yield '|---' * 5 + '|'
    in_mmengine.stock(uncapped := Task('rtmdet', folder))
    capped = replace(uncapped, limit=0.8 * uncapped.peak)
    times = _timed_pairs(capped, in_mmengine.checkpointing_runner)
    yield row_for('RTMDet at 80%, `activation_checkpointing`', times)
    times = _timed_pairs(Task('retinanet', folder, poisoned=True), in_mmengine.skipping_runner)
    yield row_for('RetinaNet with a NaN image, no backward', times)


def _timed_pairs(task: Task, peer: Callable[[Task], Runner]) -> np.ndarray:
    """Seconds for (the peer's, mmoom's) steps. Only the first epoch has the task's NaN image."""
    runners = peer(task), task.runner(runs.ALL_HOOKS)
    meters = CudaLikeMeter(task.limit), CudaLikeMeter(task.limit)
    clean = list(replace(task, poisoned=False).loader(BATCH))
    batches = [*task.loader(BATCH), *clean * (_EPOCHS - 1)]
    times = np.zeros((len(batches), 2))
    for index, side in in_turn(len(times)):
        batch, start = copy.deepcopy(batches[index]), time.process_time()
        with meters[side]:
            runners[side].train_loop.run_iter(index, batch)
        times[index, side] = time.process_time() - start
    runs.assert_same(*(dict(runner.model.named_parameters()) for runner in runners))
    return times
