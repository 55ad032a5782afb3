"""Run a check over a dataset's samples on all cores, with a progress bar."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
from collections import deque
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Callable, Iterator, Sequence

import cv2
import torch
from rich.console import Console
from rich.progress import Progress

from mmoom.commands.check.findings import Findings

Check = Callable[[int, Findings], None]

_LARGEST_CHUNK = 256
_CHUNKS_PER_CORE = 32
# Forked workers inherit the check from here, so no dataset is pickled or copied.
_CURRENT: list[Check] = []


def run_on_all_cores(check: Check, indices: Sequence[int], title: str, names_all: bool) -> Findings:
    """The findings are in the order of `indices`. `names_all` keeps every file's name."""
    cores = min(_cores(), len(indices)) or 1
    length = min(_LARGEST_CHUNK, len(indices) // (cores * _CHUNKS_PER_CORE) + 1)
    findings = Findings()
    pending: deque[tuple[int, Future[Findings]]] = deque()
    # It has no thread of its own to redraw it, since a fork could copy that thread's lock.
    bar = Progress(
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with _workers(check, cores) as pool, bar:
        task = bar.add_task(title, total=len(indices))

        def collect(leaving: int) -> None:
            while len(pending) > leaving:
                count, future = pending.popleft()
                findings.merge(future.result())
                if not names_all:
                    findings.forget_rest()
                bar.update(task, advance=count, refresh=True)

        for start in range(0, len(indices), length):
            chunk = indices[start : start + length]
            pending.append((len(chunk), pool.submit(_check_chunk, chunk)))
            collect(leaving=3 * cores)
        collect(leaving=0)
    return findings


@contextmanager
def _workers(check: Check, cores: int) -> Iterator[Executor]:
    pool: Executor
    if 'fork' in multiprocessing.get_all_start_methods():
        pool = ProcessPoolExecutor(cores, multiprocessing.get_context('fork'), _start_worker)
    else:
        pool = ThreadPoolExecutor(cores)
    _CURRENT.append(check)
    try:
        with pool:
            yield pool
    except BrokenProcessPool as error:
        raise ValueError(
            'a process died while it loaded samples. A decoder may have crashed on a file, or '
            'memory ran out.'
        ) from error
    finally:
        _CURRENT.pop()


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process answers Ctrl-C
    gc.freeze()  # a collection would copy every page of the parent's objects
    cv2.setNumThreads(0)
    torch.set_num_threads(1)


def _check_chunk(indices: Sequence[int]) -> Findings:
    findings = Findings()
    for index in indices:
        _CURRENT[-1](index, findings)
    return findings


def _cores() -> int:
    if hasattr(os, 'sched_getaffinity'):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
