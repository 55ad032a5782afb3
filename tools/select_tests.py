"""Which tests each stack runs, as marker expressions. tests/support/markers.py sets the markers.

As a pytest plugin, it keeps a list of the tests that have run, and marks them in later runs.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # run_tests.py imports this file in a Python that may have no pytest
    import pytest

_QUICK = '(quick or not (slow or toolbox or process or ranks))'
_TOY_RANKS = '(ranks and not (slow or toolbox))'

# What run_tests.py runs without flags. The second stack gets what the first has skipped.
DEFAULT = f'{_QUICK} and not ran'
# What a stack repeats of the tests that other stacks have run: those that can differ there.
REPEATED = {
    # oldest has the same torch and mmengine, but no toolbox.
    'legacy': f'{_QUICK} and (toolbox or process)',
    # simulated has the same torch, so this takes what that leaves out.
    'latest': f'{_TOY_RANKS} or {_QUICK} and not text and (mmengine or only_on or not device)',
    'simulated': f'{_QUICK} and device',
    'oldest': f'{_TOY_RANKS} or {_QUICK}',
    'fork': f'{_QUICK} and mmengine',
    # These have the torch of other stacks, and run only what needs their libraries.
    'mmagic': 'not ran',
    'trainers': 'not ran',
    'trainers-simulated': 'trainer and not (ranks or slow or process)',
}


def all_on(stack: str) -> str:
    """A stack also runs what no other has run, so a test that one stack skips is never lost."""
    return f'not ran_here and (not ran or {REPEATED.get(stack, _QUICK)})'


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption('--stack-name', help='the stack that this run is on')
    parser.addoption('--already-run', type=Path, help='the list, which this run adds to')


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line('markers', 'ran: it has run on some stack')
    config.addinivalue_line('markers', 'ran_here: it has run on this stack')


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    by_id = {_id_of(item.nodeid): item for item in items}
    for line in config.getoption('already_run').read_text(encoding='utf-8').splitlines():
        stack, test = line.split(' ', 1)
        if test in by_id:
            by_id[test].add_marker('ran')
            if stack == config.getoption('stack_name'):
                by_id[test].add_marker('ran_here')


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if hasattr(config, 'workerinput'):  # pytest-xdist's main process has every worker's reports
        return
    stack = config.getoption('stack_name')
    reports = [*terminalreporter.getreports('passed'), *terminalreporter.getreports('failed')]
    with config.getoption('already_run').open('a', encoding='utf-8') as file:
        file.writelines(f'{stack} {_id_of(report.nodeid)}\n' for report in reports)


def _id_of(nodeid: str) -> str:
    """pytest-xdist adds a test's group to its id."""
    return re.sub(r'@\w+$', '', nodeid)
