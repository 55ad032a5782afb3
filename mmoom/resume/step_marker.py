"""A file that names the step in progress, so that the next process knows where this one died."""

from __future__ import annotations

import faulthandler
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmoom.utils.processes import innermost_lines

_WIDTH = 16


class Death(NamedTuple):
    """`crash` is empty if the process was ended from outside, as by SIGKILL."""

    iteration: int
    crash: str


class StepMarker:
    """A process that ends in an orderly way removes it. Python adds the stack of a crash."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path = _path_of(folder, rank)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open('wb', buffering=0)
        self._iteration = -1
        self.mark(0)
        if not faulthandler.is_enabled():  # the user's own choice of file can't be put back
            faulthandler.enable(self._file, all_threads=False)
            _RECORDING.append(self)

    def mark(self, iteration: int) -> None:
        """0 is for the time between steps."""
        if iteration != self._iteration:
            self._iteration = iteration
            with suppress(OSError):
                self._file.seek(0)
                self._file.write(f'{iteration:<{_WIDTH - 1}}\n'.encode())

    def close(self, crash: str = '') -> None:
        """`crash` is an error that no process can go on after."""
        if self in _RECORDING:
            _stop_recording()
        with suppress(OSError), self._file:
            self._file.write(crash.encode(errors='replace'))
        if not crash:
            self.remove()

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def death_in(folder: Path, rank: int) -> Death | None:
    with suppress(OSError, ValueError):
        text = _path_of(folder, rank).read_text(errors='replace')
        if iteration := int(text[:_WIDTH]):
            cause, _, stack = text[_WIDTH:].partition('\n')
            lines = innermost_lines(stack)
            return Death(iteration, f'{cause}, in {lines}' if lines else cause)
    return None


def _path_of(folder: Path, rank: int) -> Path:
    return folder / f'step_rank{rank}.txt'


def _stop_recording() -> None:
    if _RECORDING:
        _RECORDING.clear()
        faulthandler.disable()


_RECORDING: list[StepMarker] = []
if hasattr(os, 'register_at_fork'):  # a child's crash is not this process's
    os.register_at_fork(after_in_child=_stop_recording)
