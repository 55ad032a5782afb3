"""Time the same steps without the hooks and with them: in turn, or at once on one core."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import platform
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch
from mmengine.runner import Runner, set_random_seed

from mmoom.utils.patching import patched
from tests.support import devices, runs

WARM_UP = 12
_LONGEST_WAIT = 600  # seconds, in case the other side has failed


def started(runner: Runner) -> Runner:
    """Do all that `train` does before its first iteration."""
    loop = runner.train_loop

    def begin() -> None:
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        runner.model.train()

    def call_but_the_last(stage: str, **arguments: Any) -> None:
        if stage != 'after_run':  # the hooks would stop guarding
            Runner.call_hook(runner, stage, **arguments)

    runner.call_hook = call_but_the_last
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


def finish(run: runs.Run, hooks: list[Any]) -> None:
    Runner.call_hook(run.runner, 'after_run')
    assert bool(run.events('loss')) == bool(hooks), 'the steps were not guarded'
    assert not run.events('non_finite', 'skip') and not any(map(run.events, ('oom', 'divergence')))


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
    finish(run, hooks)
    if devices.name() != 'cuda':  # a GPU's default kernels don't repeat themselves
        runs.assert_same(*(runner.model.state_dict() for runner in both))
    return times[WARM_UP:]


def timed_on_one_core(build: Callable[..., runs.Run], pairs: int, hooks: list[Any]) -> np.ndarray:
    """As `timed_pairs`, in CPU seconds. It needs Linux.

    A shared machine changes its speed by several percent from one second to the next. Two processes
    on one core take turns every few milliseconds, so both meet the same speed.
    """
    spawn, core = multiprocessing.get_context('spawn'), max(os.sched_getaffinity(0))
    with spawn.Manager() as manager, tempfile.TemporaryDirectory() as folder:
        barrier = manager.Barrier(2, timeout=_LONGEST_WAIT)
        folders = [Path(folder, name) for name in ('stock', 'guarded')]
        with ProcessPoolExecutor(2, spawn) as pool:
            sides = [
                pool.submit(_one_side, build, its_hooks, WARM_UP + pairs, core, barrier, its_folder)
                for its_hooks, its_folder in zip(([], hooks), folders)
            ]
            times = np.array([side.result() for side in sides]).T
        runs.assert_same(*(torch.load(one / 'weights.pth') for one in folders))
    return times[WARM_UP:]


def _one_side(
    build: Callable[..., runs.Run], hooks: list[Any], steps: int, core: int, barrier: Any, to: Path
) -> list[float]:
    os.sched_setaffinity(0, {core})
    torch.set_num_threads(1)
    steady_the_cpu()
    run = build(hooks, iters=steps, log_level='ERROR', work_dir=to)
    loop, times = started(run.runner).train_loop, []
    for index in range(steps):
        batch = next(loop.dataloader_iterator)
        set_random_seed(index)
        barrier.wait()
        start = time.process_time()
        loop.run_iter(batch)
        times.append(time.process_time() - start)
        barrier.wait()  # loading the next batch would push the slower side out of the caches
    finish(run, hooks)
    torch.save(run.runner.model.state_dict(), to / 'weights.pth')
    return times
