"""Real processes on this machine, kept from test to test since starting them is slow."""

import gc
import multiprocessing
import os
import queue
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests.support import devices
from tools.stacks import device_environ

_PATIENCE = 300


def _backend(rank, size):
    if devices.name() != 'cuda':
        return 'gloo'
    os.environ['LOCAL_RANK'] = str(rank % torch.cuda.device_count())
    torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
    os.environ['NCCL_SOCKET_IFNAME'] = 'lo'
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f'rank{rank}', NCCL_NET='Socket')
    return 'nccl'


def _serve(rank, size, store, jobs, results):
    devices.set_up()
    os.environ.update(RANK=str(rank), LOCAL_RANK='0', WORLD_SIZE=str(size))
    os.environ['GLOO_SOCKET_IFNAME'] = os.environ.get('GLOO_SOCKET_IFNAME', 'lo')
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024  # so that a small model has several buckets
    timeout = timedelta(seconds=_PATIENCE)
    dist.init_process_group(_backend(rank, size), f'file://{store}', timeout, size, rank)
    for function, arguments in iter(jobs.get, None):
        gc.freeze()  # each rescue collects garbage, which is slow over all that was imported
        try:
            results.put((rank, True, function(**arguments)))
        except BaseException:
            results.put((rank, False, traceback.format_exc()))


class Cluster:
    def __init__(self, size, folder, patience=_PATIENCE):
        self._patience = patience
        context = multiprocessing.get_context('spawn')
        self.size, self.is_broken = size, False
        self._results = context.Queue()
        self._jobs = [context.Queue() for _ in range(size)]
        self._processes = [
            context.Process(target=_serve, args=(rank, size, folder / 'store', jobs, self._results))
            for rank, jobs in enumerate(self._jobs)
        ]
        with mock.patch.dict(os.environ, device_environ(devices.name())):
            for process in self._processes:
                process.start()

    def run(self, function, expect=None, **arguments):
        """Call `function` on every rank, and return the first `expect` results in rank order."""
        for jobs in self._jobs:
            jobs.put((function, arguments))
        self.is_broken, results = True, {}
        while len(results) < (expect or self.size):
            try:
                rank, succeeded, result = self._results.get(timeout=self._patience)
            except queue.Empty:
                raise AssertionError(f'only ranks {list(results)} finished') from None
            assert succeeded, f'rank {rank}: {result}'
            results[rank] = result
        self.is_broken = expect is not None
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def assert_ranks_agree(module):
    flat = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
    everyones = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, flat)
    assert all(torch.equal(flat, other) for other in everyones)
