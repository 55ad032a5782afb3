"""Describe this process, so that a reader of its events can tell whether it still runs."""

from __future__ import annotations

import os
import socket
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
