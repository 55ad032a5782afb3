"""How much host memory this process and its workers hold."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import re
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

_STATUS_LINE = re.compile(rb'\n(VmSize|VmHWM|VmRSS|RssAnon|RssShmem|VmData):\s+(\d+)')


class Footprint(NamedTuple):
    """Bytes. Outside Linux, all that is resident counts as private."""

    private: int  # resident, and neither a file's nor shared
    shared: int = 0
    resident: int = 0
    peak: int = 0  # the largest resident size so far
    data: int = 0  # what RLIMIT_DATA counts
    address_space: int = 0  # what RLIMIT_AS counts


def footprint() -> Footprint:
    # psutil has no peak, and doesn't tell shared memory from mapped files.
    try:
        with open('/proc/self/status', 'rb', buffering=0) as file:
            size = {name: int(kib) << 10 for name, kib in _STATUS_LINE.findall(file.read(8192))}
        return Footprint(
            private=size[b'RssAnon'],
            shared=size[b'RssShmem'],
            resident=size[b'VmRSS'],
            peak=size[b'VmHWM'],
            data=size[b'VmData'],
            address_space=size[b'VmSize'],
        )
    except (OSError, KeyError):
        memory = psutil.Process().memory_info()
        peak = getattr(memory, 'peak_wset', None) or _peak_on_unix()
        return Footprint(memory.rss, 0, memory.rss, peak, getattr(memory, 'data', 0), memory.vms)


def _peak_on_unix() -> int:
    import resource

    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == 'darwin' else most * 1024


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *('arena', 'ordblks', 'smblks', 'hblks', 'hblkhd'),
            *('usmblks', 'fsmblks', 'uordblks', 'fordblks', 'keepcost'),
        )
    )


def _from_libc(name: str, result: Any, *arguments: Any) -> Any:
    try:
        # PYFUNCTYPE keeps the GIL, which a busy thread could take milliseconds to give back.
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.CDLL(None)))
    except (AttributeError, OSError, TypeError):
        return None


_mallinfo2 = _from_libc('mallinfo2', _MallocInfo)
_malloc_trim = _from_libc('malloc_trim', ctypes.c_int, ctypes.c_size_t)


@functools.lru_cache(maxsize=None)  # a handler can't be removed, so register it once
def trim_forked_workers() -> None:
    """Have each forked process drop the free pages that it inherits, where a leak wouldn't show."""
    if _malloc_trim is not None:
        os.register_at_fork(after_in_child=functools.partial(_malloc_trim, 0))


def heap_bytes() -> int | None:
    """Bytes that malloc has handed out: far steadier than the resident size. Needs glibc 2.33."""
    if _mallinfo2 is None:
        return None
    heap = _mallinfo2()
    return heap.uordblks + heap.hblkhd


class Workers:
    """The processes that `multiprocessing` started from this one, as dataloaders do."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}

    @property
    def pids(self) -> frozenset[int]:
        return frozenset(self._processes)

    def private_bytes(self) -> int:
        known, self._processes = self._processes, {}
        total = 0
        for pid in (child.pid for child in multiprocessing.active_children() if child.pid):
            with suppress(psutil.Error):  # It may end at any moment.
                process = known.get(pid) or psutil.Process(pid)
                memory = process.memory_info()
                total += memory.rss - getattr(memory, 'shared', 0)
                self._processes[pid] = process
        return total
