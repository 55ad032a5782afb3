"""Run the tests on each stack, setting it up first. Other arguments go to pytest."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Collection, Iterator, Sequence

import stacks

_PASSED, _NONE_SELECTED = 0, 5  # pytest's exit statuses
_VERDICTS = {_PASSED: 'passed', _NONE_SELECTED: 'no test selected'}


def default_stacks() -> list[stacks.Stack]:
    """The first runs every test that it can. select_tests.py says what the others run."""
    if stacks.find_conda():
        return [
            stacks.STABLE,
            stacks.LEGACY,
            stacks.LATEST,
            stacks.SIMULATED,
            stacks.OLDEST,
            stacks.FORK,
        ]
    print('The simulated CUDA device is left out: it needs micromamba, mamba or conda on PATH.')
    return [stacks.SOURCE]


def pythons_of(chosen: Sequence[stacks.Stack]) -> Iterator[Path]:
    """A set-up mostly waits for downloads, so it runs while an earlier stack is tested."""
    with ThreadPoolExecutor(1) as builder:
        yield from builder.map(stacks.ensure, chosen)


def succeeded(statuses: Collection[int]) -> bool:
    """A selection may leave one stack with nothing to run, but not all of them."""
    return _PASSED in statuses and set(statuses) <= {_PASSED, _NONE_SELECTED}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        '--stack', choices=stacks.STACKS, action='append', help='run on this stack; may be repeated'
    )
    parser.add_argument('--everything', action='store_true', help='run every test on every stack')
    ours, theirs = parser.parse_known_args(argv)
    chosen = [stacks.STACKS[name] for name in ours.stack] if ours.stack else default_stacks()

    statuses, summary = [], []
    with tempfile.NamedTemporaryFile(suffix='.txt') as already_run:
        for python, stack in zip(pythons_of(chosen), chosen):
            command = [str(python), '-m', 'pytest', '-n', '2', '--dist', 'loadgroup']
            if not ours.everything:
                command += ['-p', 'tools.select_tests', f'--stack-name={stack.name}']
                command += [f'--already-run={already_run.name}']
            print(f'\nTesting on the {stack.name} stack', flush=True)
            environment = {**stacks.one_thread_environ(), stacks.DEVICE_VARIABLE: stack.device}
            start = time.monotonic()
            statuses.append(subprocess.call([*command, *theirs], cwd=stacks.ROOT, env=environment))
            verdict, minutes = (
                _VERDICTS.get(statuses[-1], 'FAILED'),
                (time.monotonic() - start) / 60,
            )
            summary.append(f'{stack.name}: {verdict} ({minutes:.1f} min)')
    print('\n' + '; '.join(summary))
    return 0 if succeeded(statuses) else 1


if __name__ == '__main__':
    sys.exit(main())
