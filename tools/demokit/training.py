"""One of the demo's training runs, in a process of its own."""

from __future__ import annotations

import re
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Mapping

from .summary import Result, read_result

_ROOT = Path(__file__).resolve().parents[2]
_CONSOLE = 'console.log'
# The report's summary, which ends the demo, has the list of what to do.
_WORTH_SHOWING = re.compile(r' - mmengine - \w+ - ((mmoom: (?!what to do)|Epoch\().*)')
_CLUTTER = re.compile(r' +(base_lr|lr|time|data_time|loss_\w+): \S+')


class Training:
    """configs/demo/<name>.py, in a folder of that name."""

    def __init__(self, python: Path, folder: Path, environment: Mapping[str, str]) -> None:
        self.folder, self._environment = folder, {**environment, 'PYTHONUTF8': '1'}
        config = _ROOT / 'configs' / 'demo' / f'{folder.name}.py'
        self._command = [python, _ROOT / 'tools' / 'train.py', config, '--work-dir', folder]
        folder.mkdir()
        self.start()

    def start(self, *options: str) -> None:
        with open(self.folder / _CONSOLE, 'ab') as console:
            self._first_byte = console.tell()
            self.process = subprocess.Popen(
                [*self._command, *options],
                stdout=console,
                stderr=subprocess.STDOUT,
                env=self._environment,
            )

    def follow(self) -> Iterator[str]:
        """The log's progress and mmoom's messages, as they come, until the process ends."""
        with open(self.folder / _CONSOLE, encoding='utf-8', errors='replace') as console:
            console.seek(self._first_byte)
            unfinished, is_running = '', True
            while is_running:
                time.sleep(0.2)
                is_running = self.process.poll() is None
                *lines, unfinished = (unfinished + console.read()).split('\n')
                for found in filter(None, map(_WORTH_SHOWING.search, lines)):
                    yield _CLUTTER.sub('', found[1])

    def follow_through_a_kill(self) -> Iterator[str]:
        yield from self.follow()
        if self.process.returncode == 128 + signal.SIGTERM:
            yield 'The process has ended. Starting it again, with --resume.'
            self.start('--resume')
            yield from self.follow()

    def result(self) -> Result:
        return read_result(self.folder / _CONSOLE, self.process.wait())


@contextmanager
def launched(
    python: Path, name: str, work_dir: Path, environment: Mapping[str, str]
) -> Iterator[Training]:
    """Start configs/demo/<name>.py in <work_dir>/<name>. It doesn't outlive the block."""
    training = Training(python, work_dir / name, environment)
    try:
        yield training
    finally:
        training.process.kill()
        training.process.wait()
