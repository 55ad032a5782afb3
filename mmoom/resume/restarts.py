"""Tell whether this process is a restart, and replace it by a new one."""

from __future__ import annotations

import builtins
import logging
import multiprocessing
import os
import socket
import sys
import threading
from contextlib import suppress
from typing import Collection, NoReturn

import psutil
import torch.distributed as dist

# "Try again later", in sysexits.h. A Slurm script can requeue the job on it.
RESTART_STATUS = 75
_OWN_RESTART = 'MMOOM_RESTART_FROM'
_TORCHRUN_COUNT, _SLURM_JOB = 'TORCHELASTIC_RESTART_COUNT', 'SLURM_JOB_ID'
_FIRST_FOLDER = '.'
with suppress(OSError):  # a script may change its folder later
    _FIRST_FOLDER = os.getcwd()


def take_own_restart() -> str | None:
    """The checkpoint that this process saved before it replaced itself."""
    return os.environ.pop(_OWN_RESTART, None)


def is_own_restart() -> bool:
    return _OWN_RESTART in os.environ


def names_of_launcher() -> list[str]:
    """What stays the same when the launcher starts this rank again."""
    names = [f'Slurm {os.environ[_SLURM_JOB]}'] if _SLURM_JOB in os.environ else []
    # Each torchrun has a temporary folder, with one in it for each attempt. Its run id is `none`.
    folder, found, _ = os.environ.get('TORCHELASTIC_ERROR_FILE', '').rpartition('attempt_')
    if found:
        return [*names, f'torchrun {socket.gethostname()} {folder}']
    return [*names, f'job {os.environ.get("TORCHELASTIC_RUN_ID", "")}']


def is_restart_by(earlier_launchers: Collection[str]) -> bool:
    """torchrun counts no restart when a node joins or leaves, so it needn't say that it is one."""
    requeued, retried = _count('SLURM_RESTART_COUNT'), _count(_TORCHRUN_COUNT)
    says_so = dict(
        Slurm=requeued, torchrun=True, job=retried or (requeued and _SLURM_JOB not in os.environ)
    )
    known = [name for name in names_of_launcher() if name in earlier_launchers]
    return any(says_so[name.partition(' ')[0]] for name in known)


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
    if 'TORCHELASTIC_MAX_RESTARTS' in os.environ and _SLURM_JOB not in os.environ:
        is_spent = _count(_TORCHRUN_COUNT) >= _count('TORCHELASTIC_MAX_RESTARTS')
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
