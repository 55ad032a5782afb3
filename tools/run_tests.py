"""Run the quick tests, after setting up their stacks. Other arguments go to pytest."""

from __future__ import annotations

import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Collection, Iterator, Sequence

import select_tests
import stacks

ALREADY_RUN = stacks.STACKS_DIR / 'already_run.txt'
_PASSED, _NONE_SELECTED = 0, 5  # pytest's exit statuses
_VERDICTS = {_PASSED: 'passed', _NONE_SELECTED: 'no test selected'}


def default_stacks(is_quick: bool) -> list[stacks.Stack]:
    """A test that several stacks can run falls to the first, so the slow simulated one is late."""
    if not stacks.find_conda():
        print('The simulated CUDA device is left out: it needs micromamba, mamba or conda on PATH.')
        return [stacks.SOURCE]
    if is_quick:
        return [stacks.STABLE, stacks.SIMULATED]
    names = ('stable', 'legacy', 'latest', 'simulated', 'oldest', 'fork')
    names += ('mmagic', 'trainers')
    return [*map(stacks.STACKS.__getitem__, names), replace(stacks.TRAINERS, device='simulated')]


def label_of(stack: stacks.Stack) -> str:
    """One stack may run on two devices."""
    is_usual = stack.device == stacks.STACKS[stack.name].device
    return stack.name if is_usual else f'{stack.name}-{stack.device}'


def pythons_of(chosen: Sequence[stacks.Stack]) -> Iterator[Path]:
    """A set-up mostly waits for downloads, so it runs while an earlier stack is tested."""
    with ThreadPoolExecutor(1) as builder:
        yield from builder.map(stacks.ensure, chosen)


def succeeded(statuses: Collection[int]) -> bool:
    """A selection may leave one stack with nothing to run, but not all of them."""
    return _PASSED in statuses and set(statuses) <= {_PASSED, _NONE_SELECTED}


def parse(argv: Sequence[str] | None) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    amount = parser.add_mutually_exclusive_group()
    for flag, meaning in (
        ('--all', 'run every test at least once, and use every stack'),
        ('--rest', 'as --all, without what the previous command has run'),
        ('--everything', 'run every test on every stack'),
    ):
        amount.add_argument(flag, action='store_true', help=meaning)
    parser.add_argument(
        '--stack',
        choices=stacks.STACKS,
        action='append',
        help='as --all, on this stack; may be repeated',
    )
    parser.add_argument('-m', dest='markers', help='only tests that match this marker expression')
    return parser.parse_known_args(argv)


def run_pytest(python: Path, stack: stacks.Stack, arguments: Sequence[str]) -> int:
    command = [str(python), '-m', 'pytest', '-n', '2', '--dist', 'loadgroup']
    command += ['-p', 'tools.select_tests', f'--stack-name={label_of(stack)}']
    command += ['-o', f'testpaths={stack.tests}']
    command += [f'--already-run={ALREADY_RUN}', *arguments]
    environment = {**stacks.one_thread_environ(), stacks.DEVICE_VARIABLE: stack.device}
    return subprocess.call(command, cwd=stacks.ROOT, env=environment)


def main(argv: Sequence[str] | None = None) -> int:
    ours, theirs = parse(argv)
    is_quick = not (ours.all or ours.rest or ours.everything or ours.stack)
    chosen = [stacks.STACKS[name] for name in ours.stack or ()] or default_stacks(is_quick)
    ALREADY_RUN.parent.mkdir(exist_ok=True)
    ALREADY_RUN.open('a' if ours.rest else 'w').close()

    statuses, summary = [], []
    for python, stack in zip(pythons_of(chosen), chosen):
        share = select_tests.DEFAULT if is_quick else select_tests.all_on(label_of(stack))
        wanted = filter(None, (None if ours.everything else share, ours.markers))
        markers = ' and '.join(f'({expression})' for expression in wanted)
        print(f'\nTesting on the {label_of(stack)} stack', flush=True)
        start = time.monotonic()
        statuses.append(run_pytest(python, stack, ['-m', markers, *theirs]))
        verdict, minutes = _VERDICTS.get(statuses[-1], 'FAILED'), (time.monotonic() - start) / 60
        summary.append(f'{label_of(stack)}: {verdict} ({minutes:.1f} min)')
    print('\n' + '; '.join(summary))
    return 0 if succeeded(statuses) else 1


if __name__ == '__main__':
    sys.exit(main())
