"""Take listed files out of the training set, before any wrapper, sampler or schedule counts it."""

from __future__ import annotations

import copy
import functools
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS
from mmengine.runner import BaseLoop, Runner

from mmoom.data.exclude_list import Line, UnusableList, read_lines
from mmoom.data.matching import DataFile, Matches, match
from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.file_names import sources_of, wrapped_by
from mmoom.integrations.mmengine.new_loops import around_new_loops
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.utils.text import counted, listed

_NAMES_A_FILE = ('path', 'file', 'filename', 'file_name')
_MOST_NAMED = 100
_INSTEAD = 'Remove those samples from the annotation file instead.'


@dataclass
class _Exclusion:
    matches: Matches
    dropped: int
    kept: int


_OF_RUNNER: WeakKeyDictionary[Runner, _Exclusion] = WeakKeyDictionary()


@functools.lru_cache(maxsize=None)
def exclude_in_new_loops(lists_of: Callable[[Runner], Sequence[str]]) -> None:
    def build_without(build: Any, loop: BaseLoop, runner: Runner, dataloader: Any) -> None:
        is_training = hasattr(type(loop), 'max_iters')
        if is_training and isinstance(dataloader, dict) and (lists := lists_of(runner)):
            dataset, _OF_RUNNER[runner] = without_listed(dataloader['dataset'], lists)
            dataloader = dict(dataloader, dataset=dataset)
        build(loop, runner, dataloader)

    around_new_loops(build_without)


def report_exclusion(runner: Runner, lists: Sequence[str]) -> set[str]:
    """All ranks call it together. Returns the files that were left out."""
    if not lists:
        return set()
    journal = journal_of(runner)
    if (exclusion := _OF_RUNNER.get(runner)) is None:
        message = (
            '`exclude` came too late: the training loader was built already. Give '
            'train_dataloader as a dict, and the hook in custom_hooks.'
        )
        raise journal.stop('exclude', message)
    files, unmatched = exclusion.matches
    if len(set(counts := peers_of(runner).gather(exclusion.dropped))) > 1:
        message = (
            f'`exclude` leaves out another number of samples on each rank: {list(counts)}. Give '
            f'every machine the same {listed(lists)}.'
        )
        raise journal.stop('exclude', message)
    message = (
        f'training leaves out {counted(exclusion.dropped, "sample")} listed in {listed(lists)}, '
        f'and has {exclusion.kept:,} left.'
    )
    details: dict[str, Any] = dict(lists=list(lists), dropped=exclusion.dropped)
    journal.record('exclude', 'apply', message, logging.INFO, kept=exclusion.kept, **details)
    if unmatched and runner.rank == 0:
        with journal.optional('name the lines that match no sample'):
            names = [str(line) for line in unmatched][:_MOST_NAMED]
            journal.record('exclude', 'unmatched', _on_unmatched(runner, unmatched), lines=names)
    return files


def _on_unmatched(runner: Runner, unmatched: Mapping[Line, list[str]]) -> str:
    val = getattr(getattr(runner.val_loop, 'dataloader', None), 'dataset', None)
    val_files = (file for one, _ in sources_of(val) for files in _files_of(one) for file in files)
    nowhere, notes = unmatched, []
    with suppress(UnusableList):
        nowhere = match(list(unmatched), val_files).unmatched
    for line, similar in list(unmatched.items())[:_MOST_NAMED]:
        if line not in nowhere:
            notes.append(f'{line} is of the validation set, which is always scored whole')
        elif not line.text.isprintable():
            notes.append(f'{line}, which is not UTF-8: save the list as UTF-8')
        else:
            notes.append(f'{line} (a similar file is {similar[0]!r})' if similar else str(line))
    more = f'; and {len(unmatched) - len(notes):,} more' * (len(unmatched) > len(notes))
    return (
        f'No training sample matches {counted(len(unmatched), "line")}: {"; ".join(notes)}{more}.'
    )


def without_listed(settings: Any, lists: Sequence[str]) -> tuple[Any, _Exclusion]:
    """Wrappers note their lengths as they are built, so they are built again from the config."""
    sources: list[Any] = []
    try:
        lines = [line for path in lists for line in read_lines(path)]
        settings = _with_lasting_sources(settings, sources)
        DATASETS.build(copy.deepcopy(settings))
        files = [list(_files_of(source)) for source in sources]
        if not any(any(of_source) for of_source in files):
            raise UnusableList(f"the training set's records name no file. {_INSTEAD}")
        matches = match(lines, (file for rows in files for row in rows for file in row))
        before = sum(map(len, sources))
        for source, rows in zip(sources, files):
            _drop(source, [any(file.path in matches.files for file in row) for row in rows])
        if not (kept := sum(map(len, sources))):
            raise UnusableList(f'{listed(lists)} lists every sample of the training set.')
    except UnusableList as error:
        raise TrainingStopped(f"`exclude` can't be used: {error}", 'exclude') from None
    return settings, _Exclusion(matches, before - kept, kept)


def _with_lasting_sources(settings: Any, sources: list[Any]) -> Any:
    """The config, in which each innermost dataset is built only once, and added to `sources`."""
    if isinstance(settings, (list, tuple)):
        return [_with_lasting_sources(one, sources) for one in settings]
    if not isinstance(settings, dict):
        if wrapped_by(settings):
            raise UnusableList(
                f'{type(settings).__name__} has counted its samples already. Give it as a dict.'
            )
        sources.append(source := _initialised(copy.copy(settings)))
        return dict(type=lambda: source)
    if 'KFold' in str(settings.get('type')):
        raise UnusableList(f'validation samples would move into the training folds. {_INSTEAD}')
    inner = {
        key: _with_lasting_sources(settings[key], sources)
        for key in ('dataset', 'datasets')
        if isinstance(settings.get(key), (dict, list, tuple, BaseDataset))
    }
    if inner:
        return dict(settings, **inner)
    built: list[Any] = []

    def build(**arguments: Any) -> Any:
        if not built:
            built.append(_initialised(DATASETS.build(dict(arguments, type=settings['type']))))
            sources.extend(built)
        return built[0]

    return dict(settings, type=build)


def _initialised(dataset: Any) -> Any:
    if hasattr(dataset, 'full_init'):
        dataset.full_init()
    return dataset


def _drop(source: Any, is_listed: Sequence[bool]) -> None:
    if any(is_listed):
        kept = [index for index, one in enumerate(is_listed) if not one]
        source.get_subset_(kept)
        if len(source) != len(kept):
            raise UnusableList(f'{type(source).__name__}.get_subset_ removes nothing. {_INSTEAD}')


def _files_of(source: Any) -> Iterator[list[DataFile]]:
    """For each sample, such as its image and its mask."""
    if isinstance(source, BaseDataset):
        root = str(getattr(source, 'data_root', None) or '')
        for index in range(len(source)):
            yield [DataFile(path, root) for path in _paths_in(source.get_data_info(index))]


def _paths_in(record: Any) -> Iterable[str]:
    for key, value in record.items() if isinstance(record, Mapping) else ():
        if str(key).endswith(_NAMES_A_FILE):
            several = value if isinstance(value, (list, tuple)) else [value]
            yield from (os.fspath(one) for one in several if isinstance(one, (str, os.PathLike)))
