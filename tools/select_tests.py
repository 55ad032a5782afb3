"""A pytest plugin that runs each test on the stacks where it can tell something new.

A stack runs every test that no earlier stack has run, so none is lost. Of the others, it repeats
those that REPEATS gives it. A test marked `slow` is never repeated.
"""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import pytest

# They read and write text, so only the version of Python and its libraries can matter to them.
_TEXT = ('tests/diagnose/', 'tests/commands/report/', 'tests/tools/', 'tests/test_layout.py')
_MMENGINE = ('tests/integrations/mmengine/', 'tests/end_to_end/', 'tests/test_configs.py')


@dataclass(frozen=True)
class Repeats:
    """The tests whose path starts with one of `paths` and none of `but`.

    Cases that differ only in their `model` count as one. Of a function's cases, one in `one_in`
    runs, and at least one.
    """

    paths: tuple[str, ...] = ('',)
    but: tuple[str, ...] = ()
    one_in: int = 4


REPEATS = {
    'simulated': Repeats(but=_TEXT, one_in=3),  # besides all the tests that need CUDA
    'latest': Repeats(but=(*_TEXT, 'tests/distributed/')),  # simulated runs DDP on this torch
    'oldest': Repeats(),
    'legacy': Repeats(_MMENGINE),  # oldest has the same torch and mmengine
    'fork': Repeats((*_MMENGINE, 'tests/hooks/', 'tests/commands/'), but=_TEXT),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption('--stack-name', help='the stack that this run is on')
    parser.addoption('--already-run', type=Path, help='a file of test ids, which this run adds to')


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    stack = config.getoption('stack_name')
    already_run = set(config.getoption('already_run').read_text(encoding='utf-8').splitlines())
    old = [item for item in items if _id_of(item.nodeid) in already_run]
    repeated = set(_repeated(old, stack))
    left_out = {item for item in old if item not in repeated}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    reports = [*terminalreporter.getreports('passed'), *terminalreporter.getreports('failed')]
    with config.getoption('already_run').open('a', encoding='utf-8') as file:
        file.writelines(f'{_id_of(report.nodeid)}\n' for report in reports)


def _repeated(items: list[pytest.Item], stack: str) -> Iterator[pytest.Item]:
    rule = REPEATS.get(stack, Repeats())
    functions: dict[str, dict[tuple, list[pytest.Item]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        is_listed = item.nodeid.startswith(rule.paths) and not item.nodeid.startswith(rule.but)
        if is_listed and not item.get_closest_marker('slow'):
            functions[_id_of(item.nodeid).partition('[')[0]][_case_of(item)].append(item)
    for function, cases in functions.items():
        # The same in every run, but other functions and stacks start at other cases and models.
        turn = zlib.crc32(f'{stack} {function}'.encode())
        chosen = list(cases.values())[turn % min(rule.one_in, len(cases)) :: rule.one_in]
        for number, models in enumerate(chosen):
            yield models[(turn + number) % len(models)]


def _case_of(item: pytest.Item) -> tuple:
    arguments = item.callspec.params if hasattr(item, 'callspec') else {}
    return tuple(
        id(value)
        for name, value in arguments.items()
        if name != 'model' or not isinstance(value, str)
    )


def _id_of(nodeid: str) -> str:
    """pytest-xdist adds a test's group to its id."""
    return re.sub(r'@\w+$', '', nodeid)
