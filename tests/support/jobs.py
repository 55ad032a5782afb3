"""Runs of support/resumable.py in processes that can be killed. They fork from one warm server."""

import functools
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from tests.support import devices
from tests.support.resumable import FIVE_HOOKS, RESUME, Kill, Setup
from tools.stacks import device_environ, one_thread_environ

_PATIENCE = 120
_IMPORTED_LATE = ['torch._dynamo', 'matplotlib.figure', 'matplotlib.backends.backend_agg', 'mmcv']


@dataclass
class Ended:
    statuses: list
    results: list  # None for a rank that didn't finish

    @property
    def outcomes(self):
        return [result and result.outcome for result in self.results]


@functools.lru_cache(maxsize=None)
def _context():
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload([__name__, *_IMPORTED_LATE])
    with mock.patch.dict(os.environ, {**one_thread_environ(), **device_environ(devices.name())}):
        first = context.Process()
        first.start()
    first.join()
    return context


def launch(setup, folder, hooks=(), ranks=1, at=None, environ=None, passes_on=True, **arguments):
    """`at` has each rank's moments. Like torchrun, it sends SIGTERM to all once a rank fails."""
    with tempfile.TemporaryDirectory() as scratch:
        processes = []
        for rank in range(ranks):
            train = functools.partial(setup.train, folder, hooks, (at or {}).get(rank), **arguments)
            job = train, rank, ranks, Path(scratch), environ or {}
            processes.append(_context().Process(target=_run_rank, args=job))
            processes[-1].start()
        try:
            _wait_for(processes, passes_on)
        finally:
            for process in processes:
                _signal(process, signal.SIGKILL)
        files = [Path(scratch, f'result{rank}') for rank in range(ranks)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    return Ended([process.exitcode for process in processes], results)


def _wait_for(processes, passes_on):
    end = time.monotonic() + _PATIENCE
    while running := [process for process in processes if process.exitcode is None]:
        if passes_on and any(process.exitcode for process in processes):
            passes_on = False
            for process in running:
                _signal(process, signal.SIGTERM)
        assert wait([one.sentinel for one in running], end - time.monotonic()), 'the job hangs'


def _signal(process, number):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _run_rank(train, rank, ranks, scratch, environ):
    os.setpgid(0, 0)
    gc.freeze()  # a collection would copy all that the server has imported
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    multiprocessing.set_start_method('fork', force=True)
    os.environ.update(environ)
    os.chdir(scratch)  # a kill in a validation leaves mmengine's .dist_test there
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the run's folder has its log
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK='0', WORLD_SIZE=str(ranks))
        os.environ.setdefault('GLOO_SOCKET_IFNAME', 'lo')
        dist._DEFAULT_FIRST_BUCKET_BYTES = 256  # so that a small model has several buckets
        dist.init_process_group('gloo', (scratch / 'store').as_uri(), rank=rank, world_size=ranks)
    try:
        result = train()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    (scratch / 'partial').with_suffix(f'.{rank}').write_bytes(pickle.dumps(result))
    (scratch / 'partial').with_suffix(f'.{rank}').rename(scratch / f'result{rank}')
    if ranks > 1:
        dist.barrier()


def killed_at_random(seed, ranks, folder):
    """Kill a random set-up up to three times. Returns its outcomes, the stock's, and the kills."""
    chance = random.Random(seed)
    setup = Setup(
        by_epoch=chance.random() < 0.5,
        workers=chance.choice([0, 2]),
        persistent=chance.random() < 0.5,
        accumulate=chance.choice([1, 2, 3]),
        checkpoint=dict(max_keep_ckpts=chance.choice([1, 2])),
        ddp=dict(broadcast_buffers=chance.random() < 0.5),
    )
    hooks = chance.choice([[RESUME], FIVE_HOOKS])
    stock, kills = launch(setup, folder / 'stock', ranks=ranks), []
    assert stock.statuses == [0] * ranks
    for attempt in range(4):
        moment, most = chance.choice([('step', 7), ('step', 7), ('save', 3), ('validation', 3)])
        kill = Kill(chance.choice([signal.SIGTERM, signal.SIGKILL]), chance.uniform(0, 0.005))
        victims = chance.choice(
            [range(ranks), [0 if moment == 'save' else chance.randrange(ranks)]]
        )
        moments = {(moment, chance.randint(1, most)): kill} if attempt < 3 else {}
        at = dict.fromkeys(victims, moments)
        ended = launch(setup, folder / 'killed', hooks, ranks, at, resume=True)
        if all(ended.results):
            break
        assert moments, f'the last process failed with {ended.statuses}'
        kills.append((signal.Signals(kill.number).name, moment))
    return ended.outcomes, stock.outcomes, kills
