"""Run the tests on each stack, setting it up first. Other arguments go to pytest."""

from __future__ import annotations

import subprocess
import sys
from argparse import ArgumentParser
from typing import Collection, Sequence

import stacks

_PASSED, _NONE_SELECTED = 0, 5  # pytest's exit statuses
# Slow tests run once: on the stack with mmdet 3.3, unless they need mmyolo or mmrotate.
# The demo also runs on the simulated device.
_SLOW_TESTS = {'legacy': 'yolov7,oriented_rcnn', 'latest': '', 'simulated': 'test_demo'}


def default_stacks() -> list[stacks.Stack]:
    if stacks.find_conda():
        return [stacks.STABLE, stacks.LEGACY, stacks.LATEST, stacks.SIMULATED]
    print('The simulated CUDA device is left out: it needs micromamba, mamba or conda on PATH.')
    return [stacks.SOURCE]


def pytest_arguments(stack: stacks.Stack) -> list[str]:
    arguments = ['-n', '2', '--dist', 'loadgroup']
    if stack.name in _SLOW_TESTS:
        arguments += ['-p', 'tools.slow_tests', f'--slow-ids={_SLOW_TESTS[stack.name]}']
    return arguments


def succeeded(statuses: Collection[int]) -> bool:
    """A selection may leave one stack with nothing to run, but not all of them."""
    return _PASSED in statuses and set(statuses) <= {_PASSED, _NONE_SELECTED}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('--stack', choices=stacks.STACKS, help='run on this stack alone')
    ours, theirs = parser.parse_known_args(argv)

    statuses = {}
    for stack in [stacks.STACKS[ours.stack]] if ours.stack else default_stacks():
        command = [str(stacks.ensure(stack)), '-m', 'pytest', *pytest_arguments(stack)]
        print(f'\nTesting on the {stack.name} stack', flush=True)
        environment = {**stacks.one_thread_environ(), stacks.DEVICE_VARIABLE: stack.device}
        statuses[stack.name] = subprocess.call(
            [*command, *theirs], cwd=stacks.ROOT, env=environment
        )
    verdicts = {_PASSED: 'passed', _NONE_SELECTED: 'no test selected'}
    print('\n' + '; '.join(f'{name}: {verdicts.get(s, "FAILED")}' for name, s in statuses.items()))
    return 0 if succeeded(statuses.values()) else 1


if __name__ == '__main__':
    sys.exit(main())
