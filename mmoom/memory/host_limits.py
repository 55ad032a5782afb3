"""What host memory will run into first: the machine, a cgroup or a resource limit."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple

import psutil

from mmoom.memory.process import Footprint, footprint

# Version 1 writes about 2**63 for "no limit".
_UNLIMITED = 2**60


class Room(NamedTuple):
    free: int
    capacity: int
    limit: str  # as a sentence would name it


class _Cgroup(NamedTuple):
    limit_file: Path
    usage_file: Path
    stat_prefix: str

    def room(self) -> Room | None:
        text = self.limit_file.read_text().strip()
        if text == 'max' or int(text) >= _UNLIMITED:
            return None
        lines = self.limit_file.with_name('memory.stat').read_text().splitlines()
        stat = dict(line.split() for line in lines)
        # Reading a dataset fills the limit with file cache, which the kernel drops before it kills.
        cache = sum(int(stat.get(f'{self.stat_prefix}{k}active_file', 0)) for k in ('', 'in'))
        used = int(self.usage_file.read_text()) - cache
        return Room(int(text) - used, int(text), "the cgroup's limit")


class HostLimits:
    """`root` is where /proc and /sys are found."""

    def __init__(self, root: Path = Path('/')) -> None:
        self._cgroups = []
        with suppress(OSError, ValueError):
            self._cgroups = [group for group in _cgroups(root) if group.room() is not None]

    def tightest(self, process: Footprint) -> Room:
        machine = psutil.virtual_memory()
        rooms = [Room(machine.available, machine.total, "the machine's memory")]
        for group in self._cgroups:
            with suppress(OSError, ValueError):
                rooms += filter(None, [group.room()])
        return min([*rooms, *_resource_limits(process)])


def share_of_free_memory() -> int:
    """What this process may take, if the machine's other ranks take as much."""
    ranks = os.environ.get('LOCAL_WORLD_SIZE') or os.environ.get('SLURM_NTASKS_PER_NODE') or ''
    return HostLimits().tightest(footprint()).free // (int(ranks) if ranks.isdigit() else 1)


def shared_memory_room() -> Room | None:
    try:
        usage = shutil.disk_usage('/dev/shm')
    except OSError:
        return None
    return Room(usage.free, usage.total, '/dev/shm')


def _cgroups(root: Path) -> Iterator[_Cgroup]:
    """This process's memory cgroup and those above it: Slurm sets the limit on a parent."""
    for line in (root / 'proc/self/cgroup').read_text().splitlines():
        _, controllers, path = line.split(':', 2)
        if not controllers:
            mount, limit, usage, prefix = '', 'memory.max', 'memory.current', ''
        elif 'memory' in controllers.split(','):
            mount, prefix = 'memory', 'total_'
            limit, usage = 'memory.limit_in_bytes', 'memory.usage_in_bytes'
        else:
            continue
        # A container may see the host's path here while its own group is mounted at the top.
        own = Path(path.lstrip('/'))
        for group in (own, *own.parents):
            folder = root / 'sys/fs/cgroup' / mount / group
            if (folder / limit).exists():
                yield _Cgroup(folder / limit, folder / usage, prefix)


def _resource_limits(process: Footprint) -> Iterator[Room]:
    if sys.platform == 'linux':
        import resource

        for name, used in (('RLIMIT_DATA', process.data), ('RLIMIT_AS', process.address_space)):
            limit = resource.getrlimit(getattr(resource, name))[0]
            if limit != resource.RLIM_INFINITY:
                yield Room(limit - used, limit, name)
