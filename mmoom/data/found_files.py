"""List the faulty files that a run finds, so that the next run can leave them out."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Collection, Iterable

from mmoom.data.exclude_list import add_to, line_to_paste, read_lines
from mmoom.events.journal import Journal
from mmoom.events.types import Event

NAME = 'exclude.txt'
_TASK = 'list the faulty files'


class FoundFiles:
    """For rank 0, whose events of training have the samples of all ranks.

    The list starts with the files that are `excluded` already, so it can replace theirs.
    """

    def __init__(self, journal: Journal, path: Path, excluded: Collection[str]) -> None:
        self._journal, self._path = journal, path
        self._known, self._excluded = set(excluded), sorted(excluded)
        self._spikes: dict[str, None] = {}
        self._has_advised = False

    def take_over(self, earlier: Path) -> None:
        """The list of the process that this one continues."""
        with self._journal.optional(_TASK):
            self._add(line.text for line in (read_lines(earlier) if earlier.exists() else ()))

    def note(self, event: Event, level: int) -> None:
        is_too_large = event['kind'] == 'oom' and event['action'] == 'skip'
        # A stop may be for a fault that most samples have. In a mosaic, any image may be at fault.
        if event['phase'] != 'train' or event['action'] == 'stop':
            return
        files = [
            sample['file']
            for sample in event.get('samples', ())
            if (sample.get('flaws') or is_too_large)
            and not sample.get('mixed')
            and (Path(sample['file']).suffix or os.path.exists(sample['file']))
        ]
        if event['kind'] == 'divergence':
            self._spikes.update(dict.fromkeys(files))
        else:
            with self._journal.optional(_TASK):
                self._add(files)

    def conclude(self) -> None:
        """A rewind clears the files of its spikes, so only those that remain are listed."""
        with self._journal.optional(_TASK):
            self._add(file for file in self._spikes if file in self._journal.advice.files)

    def _add(self, files: Iterable[str]) -> None:
        if not (files := [file for file in files if file not in self._known]):
            return
        add_to(self._path, [*self._excluded, *files])
        if not self._has_advised:
            self._has_advised, self._excluded = True, []
            message = (
                'To train without the faulty files that this run finds, put in custom_hooks: '
                f'{line_to_paste(str(self._path))}'
            )
            self._journal.record('exclude', 'write', message, logging.INFO, list=str(self._path))
