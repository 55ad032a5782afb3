"""Check the training set as a run gets it: without the files that `exclude` lists."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Sequence

from mmengine import Config

from mmoom.commands.check.findings import Entry, Findings
from mmoom.commands.config import hooks_of
from mmoom.data.exclude_list import ExcludeOptions, UnusableList, read_lines
from mmoom.data.matching import DataFile, match
from mmoom.integrations.mmengine.exclusion import without_listed


def lists_of(config: Config) -> list[str]:
    paths: list[str] = []
    for hook in hooks_of(config):
        name = str(getattr(hook.get('type'), '__name__', hook.get('type')))
        if name.endswith(('NaNSkipHook', 'GuardHook')):
            paths += ExcludeOptions(hook.get('exclude')).exclude
    return list(dict.fromkeys(paths))


def leave_out(settings: Any, lists: Sequence[str], findings: Findings) -> Any:
    """Returns the dataset's new config. `findings` has what reading the annotations shows."""
    settings, exclusion = without_listed(settings, lists)
    files = set(exclusion.matches.files)
    # The toolbox may have filtered these out already. An unreadable annotation stays a fault.
    if sizeless := findings.groups.get('zero-size'):
        with suppress(UnusableList):
            lines = [line for path in lists for line in read_lines(path)]
            files |= match(lines, map(DataFile, sizeless.images())).files
        sizeless.discard(files)
    for file in sorted(files):
        findings.add('excluded', Entry(file, ''))
    return settings
