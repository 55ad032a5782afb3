"""Sweep the toolboxes' shipped configs, and print the tables that docs/measurements.md sums up.

usage: python3 -m benchmarks sweep [WORD ...]

With words, only the configs whose toolbox/family/name has one of them. Exits 1 if a check fails.
"""

from __future__ import annotations

import json
import subprocess
import sys
from typing import Iterator

from benchmarks.sweep.models import CONFIGS, STACKS
from tools import stacks

COLUMNS = dict(
    config='Config',
    width='Width',
    healthy='Healthy',
    nan='NaN image',
    capped='Memory cap',
    offloaded='Offloaded',
    split='Split: norm, cosine',
)


def table(toolbox: str, patterns: list[str]) -> Iterator[str]:
    python = stacks.ensure(stacks.STACKS[STACKS[toolbox]])
    yield f'\n### {toolbox}\n\n| {" | ".join(COLUMNS.values())} |\n{"|---" * len(COLUMNS)}|'
    command = [str(python), '-W', 'ignore', '-m', 'benchmarks.sweep.checks', toolbox]
    left = list(patterns)
    while left:  # a crash in a compiled operator costs only its own row
        with subprocess.Popen([*command, *left], stdout=subprocess.PIPE) as process:
            for row in map(json.loads, process.stdout):
                left.pop(0)
                yield f'| {" | ".join(row.get(key, "") for key in COLUMNS)} |'
        if left:
            yield f'| {left.pop(0)} | | FAILED: it ended with {process.returncode} | | | | |'


def main(words: list[str]) -> int:
    lines = []
    for toolbox, patterns in CONFIGS.items():
        chosen = [p for p in patterns.split() if any(w in f'{toolbox}/{p}' for w in words or [''])]
        for line in table(toolbox, chosen) if chosen else ():
            print(line, flush=True)
            lines.append(line)
    if not lines:
        sys.exit(f'No config matches {" or ".join(words)}.')
    return int(any('FAILED' in line for line in lines))


if __name__ == '__main__':
    sys.exit(main(sys.argv[1:]))
