"""Describe a process: whether it still runs, where it is, and how it ended."""

from __future__ import annotations

import os
import re
import signal
import socket
from contextlib import suppress
from typing import Any, Mapping

import psutil


def this_process() -> dict[str, Any]:
    return dict(_machine(), pid=os.getpid(), born=_born(psutil.Process()))


def is_alive(described: Mapping[str, Any]) -> bool | None:
    """None if that can't be seen from here."""
    if 'pid' not in described or any(described.get(k) != v for k, v in _machine().items()):
        return None
    try:
        process = psutil.Process(described['pid'])
        is_same = abs(_born(process) - described.get('born', -1)) < 1  # numbers are used again
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OverflowError):
        return None


def innermost_lines(dump: str, most: int = 3) -> str:
    """From a stack as `faulthandler` writes it."""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
    return ', called from '.join(f'{name} ({file}:{line})' for file, line, name in frames[:most])


def name_of_exit(code: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f'exit status {code}'


def _machine() -> dict[str, Any]:
    """A container may have its host's name, but it numbers its processes by itself."""
    try:
        namespace = os.stat('/proc/self/ns/pid').st_ino
    except OSError:
        namespace = 0
    return dict(host=socket.gethostname(), namespace=namespace)


def _born(process: psutil.Process) -> float:
    """On Linux, setting the clock moves both of these times, but not their difference."""
    return round(process.create_time() - psutil.boot_time() * psutil.LINUX, 2)
