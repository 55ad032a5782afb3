"""One run of mmdet's own train.py, and what it left behind."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from mmoom.events.file import read_events
from tools import stacks


class Result(NamedTuple):
    finished: bool
    curve: dict[int, float]  # iteration to mAP
    events: list[dict[str, Any]]

    @property
    def final(self) -> float | None:
        return self.curve[max(self.curve)] if self.finished else None


def train(folder: Path, environment: dict[str, str], options: dict[str, Any]) -> Result:
    """A run that has ended in `folder` is read, and not repeated."""
    status = folder / 'status.txt'
    if not status.exists():
        folder.mkdir(parents=True, exist_ok=True)
        script, config = stacks.ROOT / 'tools' / 'train.py', Path(__file__).with_name('config.py')
        overrides = [f'{key}={value}' for key, value in options.items()]
        with open(folder / 'console.log', 'wb') as console:
            code = subprocess.call(
                [sys.executable, script, config, '--work-dir', folder, '--cfg-options', *overrides],
                stdout=console,
                stderr=subprocess.STDOUT,
                env={**stacks.one_thread_environ(), **environment, 'PYTHONPATH': str(stacks.ROOT)},
            )
        if not any(folder.glob('*/vis_data')):
            sys.exit(f'Training did not start: see {folder / "console.log"}.')
        status.write_text(str(code))
    logs = max(folder.glob('*/vis_data')).parent
    lines = [line for file in logs.glob('*/scalars.json') for line in file.read_text().splitlines()]
    curve, iteration = {}, 0
    for row in map(json.loads, lines):
        iteration = row.get('iter', iteration)  # a validation's row has none
        if 'pascal_voc/mAP' in row:
            curve[iteration] = row['pascal_voc/mAP']
    return Result(
        finished=status.read_text() == '0',
        curve=curve,
        events=[event for file in logs.glob('mmoom/events*') for event in read_events(file)],
    )
