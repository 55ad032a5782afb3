"""Tell whether this process is a restart, and replace it by a new one."""

from __future__ import annotations

import builtins
import logging
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import psutil
import torch.distributed as dist

# "Try again later", in sysexits.h. A Slurm script can requeue the job on it.
RESTART_STATUS = 75
_OWN_RESTART = 'MMOOM_RESTART_FROM'
_COUNTS = ('TORCHELASTIC_RESTART_COUNT', 'SLURM_RESTART_COUNT')
_JOB_NAMES = ('SLURM_JOB_ID', 'TORCHELASTIC_RUN_ID')
_FIRST_FOLDER = '.'
with suppress(OSError):  # a script may change its folder later
    _FIRST_FOLDER = os.getcwd()


def take_own_restart() -> str | None:
    """The checkpoint that this process saved before it replaced itself."""
    return os.environ.pop(_OWN_RESTART, None)


def is_own_restart() -> bool:
    return _OWN_RESTART in os.environ


def is_launchers_restart() -> bool:
    return any(_count(name) for name in _COUNTS)


def job_name() -> str:
    """The same after a restart. A requeued Slurm job has a new torchrun, with another name."""
    return next(filter(None, map(os.environ.get, _JOB_NAMES)), '')


def is_interactive() -> bool:
    return bool(hasattr(sys, 'ps1') or sys.flags.interactive or hasattr(builtins, 'get_ipython'))


def has_launcher() -> bool:
    return 'TORCHELASTIC_RUN_ID' in os.environ or (dist.is_available() and dist.is_initialized())


def obstacle_to_restart(is_first_run: bool) -> str | None:
    """`is_first_run`: the script has trained nothing before, which it would then train again."""
    script = getattr(sys.modules.get('__main__'), '__file__', '')
    is_main = threading.current_thread() is threading.main_thread()
    if is_interactive() or not os.path.isfile(script):
        return 'it was not started as a script'
    if multiprocessing.parent_process() is not None or not is_main or not is_first_run:
        return 'it is only a part of its script'
    if 'TORCHELASTIC_MAX_RESTARTS' in os.environ and 'SLURM_JOB_ID' not in os.environ:
        is_spent = _count(_COUNTS[0]) >= _count('TORCHELASTIC_MAX_RESTARTS')
        return "torchrun's --max_restarts allows no more" if is_spent else None
    if has_launcher():
        return None
    if not any(
        one == '-m' or os.path.isfile(os.path.join(_FIRST_FOLDER, one)) for one in _arguments()
    ):
        return 'its script has changed the working folder'
    return None if os.name == 'posix' else "Windows can't replace a process"


def run_again(checkpoint: str) -> NoReturn:
    """Replace this process by the command that started it."""
    environment = {**os.environ, _OWN_RESTART: os.path.abspath(checkpoint)}
    arguments = _arguments()
    kill_children()
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os.chdir(_FIRST_FOLDER)
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def kill_children() -> None:
    """A worker ends when its parent's process does, but that keeps its number in a restart."""
    for child in multiprocessing.active_children():
        child.kill()
    for child in multiprocessing.active_children():
        child.join(0.5)


def _arguments() -> list[str]:
    return (getattr(sys, 'orig_argv', None) or psutil.Process().cmdline())[1:]


def _count(name: str) -> int:
    text = os.environ.get(name, '')
    return int(text) if text.isdigit() else 0
