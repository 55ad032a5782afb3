"""A pytest plugin that leaves out the slow tests that another stack runs.

`-k` can't do this: it would take a test with "slow" in its name for a marked one.
"""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        '--slow-ids', default='', help='keep slow tests whose id has one of these words: a,b'
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption('markexpr'):  # the caller's own -m decides
        return
    words = [word for word in config.getoption('slow_ids').split(',') if word]
    left_out = [
        item
        for item in items
        if item.get_closest_marker('slow') and not any(word in item.nodeid for word in words)
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
