"""One of the demo's training runs, as a process of its own."""

from __future__ import annotations

import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple

from .summary import Result, read_result

_ROOT = Path(__file__).resolve().parents[2]
_CONSOLE = 'console.log'
# The report's summary, which ends the demo, has the list of what to do.
_WORTH_SHOWING = re.compile(r' - mmengine - \w+ - ((mmoom: (?!what to do)|Epoch\().*)')
_CLUTTER = re.compile(r' +(base_lr|lr|time|data_time|loss_\w+): \S+')


class Training(NamedTuple):
    folder: Path
    process: subprocess.Popen

    def follow(self) -> Iterator[str]:
        """The log's progress and mmoom's messages, as they come, until the run ends."""
        with open(self.folder / _CONSOLE, encoding='utf-8', errors='replace') as console:
            unfinished, is_running = '', True
            while is_running:
                time.sleep(0.2)
                is_running = self.process.poll() is None
                *lines, unfinished = (unfinished + console.read()).split('\n')
                for found in filter(None, map(_WORTH_SHOWING.search, lines)):
                    yield _CLUTTER.sub('', found[1])

    def result(self) -> Result:
        return read_result(self.folder / _CONSOLE, self.process.wait())


@contextmanager
def launched(
    python: Path, name: str, work_dir: Path, environment: Mapping[str, str]
) -> Iterator[Training]:
    """Start configs/demo/<name>.py in <work_dir>/<name>. It doesn't outlive the block."""
    folder = work_dir / name
    folder.mkdir()
    config = _ROOT / 'configs' / 'demo' / f'{name}.py'
    with open(folder / _CONSOLE, 'wb') as console:
        process = subprocess.Popen(
            [python, _ROOT / 'tools' / 'train.py', config, '--work-dir', folder],
            stdout=console,
            stderr=subprocess.STDOUT,
            env={**environment, 'PYTHONUTF8': '1'},
        )
    try:
        yield Training(folder, process)
    finally:
        process.kill()
        process.wait()
