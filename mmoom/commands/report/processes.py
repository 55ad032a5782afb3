"""Find the event files in a folder, and join the processes that continue each other."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

from mmoom.commands.report.fields import checked_fields
from mmoom.events.file import MAX_FILE_BYTES, numbered_lines, parse_event

_LARGEST_FILE = 8 * MAX_FILE_BYTES
_ALL_LINES = range(sys.maxsize)
_OF_A_WORK_FOLDER = '*/mmoom/events*.jsonl'


@dataclass
class Process:
    """One start of a run, on all its ranks. Only a Guard's may share its log folder with others.

    files: each with the numbers of its lines that are this process's.
    number: its place among those that share the folder, from 1.
    continues: the log folder of the process before it.
    resumed_after: the iterations that its checkpoint had trained.
    """

    folder: Path
    files: dict[Path, range] = field(default_factory=dict)
    number: int | None = None
    continues: str | None = None
    resumed_after: int = 0

    @property
    def name(self) -> str:
        name = (self.folder.parent if self.folder.name == 'mmoom' else self.folder).name
        return name if self.number is None else f'{name} ({self.number})'


def find_chains(path: Path) -> list[list[Process]]:
    """Each run's processes, oldest first. One event file is read by itself."""
    if path.is_file():
        return _runs_in(Process(path.parent, {path: _ALL_LINES}))
    patterns = ('events*.jsonl', 'mmoom/events*.jsonl', _OF_A_WORK_FOLDER)
    asked_for = {file for pattern in patterns for file in path.glob(pattern)}
    work_folders = {
        file.parents[2]
        for file in asked_for
        if file.parent.name == 'mmoom' and len(file.parents) > 2
    }
    beside = {file for folder in work_folders for file in folder.glob(_OF_A_WORK_FOLDER)}
    processes: dict[Path, Process] = {}
    for file in sorted(asked_for | beside):
        processes.setdefault(file.parent, Process(file.parent)).files[file] = _ALL_LINES
    for process in processes.values():
        _read_resume(process)
    chains = _chains_of(processes)
    chains = [chain for chain in chains if any(asked_for.intersection(one.files) for one in chain)]
    return [run for chain in chains for run in ([chain] if chain[1:] else _runs_in(chain[0]))]


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Raises OSError for a file that can't or shouldn't be read."""
    size = path.stat().st_size
    if not path.is_file():  # opening a pipe would wait for ever
        raise OSError('it is not a regular file')
    if size > _LARGEST_FILE:
        raise OSError(f'it is over {_LARGEST_FILE >> 20} MiB, and no hook writes that much')
    return numbered_lines(path)


def _read_resume(process: Process) -> None:
    event = next((one for file in process.files for one in _resumes_in(file)), None)
    if event is not None:
        process.continues = event.get('continues')
        process.resumed_after = max(0, event['iter'] - 1)


def _resumes_in(file: Path) -> Iterator[dict[str, Any]]:
    with suppress(OSError):  # a bad file is named when the run is read
        for _, line in lines_of(file):
            if '"continues"' in line and (event := _event_in(line)).get('kind') == 'resume':
                yield event


def _chains_of(processes: dict[Path, Process]) -> list[list[Process]]:
    def earlier(process: Process) -> Process | None:
        name = process.continues
        return processes.get(process.folder.parent.parent / name / 'mmoom') if name else None

    continued = {one.folder for one in map(earlier, processes.values()) if one}
    chains, seen = [], set()
    # Only edited files can make a circle, and then every process in it is continued.
    for last in sorted(processes.values(), key=lambda one: one.folder in continued):
        chain: list[Process] = []
        process = None if last.folder in seen else last
        while process is not None and all(one is not process for one in chain):
            chain.insert(0, process)
            seen.add(process.folder)
            process = earlier(process)
        chains += [chain] * bool(chain)
    return chains


def _runs_in(whole: Process) -> list[list[Process]]:
    """Guards append to the files of their `log_dir`. One that has resumed continues the last."""
    starts = {file: _starts_in(file) for file in whole.files}
    firsts = list(max(starts.values(), key=len).values())
    if len(firsts) < 2:
        return [[whole]]
    runs: list[list[Process]] = []
    began = []
    for number, event in enumerate(firsts, 1):
        process = Process(whole.folder, number=number, resumed_after=event['iter'])
        runs += [[]] * (not runs or not process.resumed_after)
        runs[-1].append(process)
        began.append((event.get('time', 0), process))
    for file, own in starts.items():
        ends = [*list(own)[1:], _ALL_LINES.stop]
        for first, end, event in zip([0, *ends], ends, own.values() or firsts):
            _, process = min(began, key=lambda pair: abs(pair[0] - event.get('time', 0)))
            process.files[file] = range(process.files.get(file, range(first, end)).start, end)
    return runs


def _starts_in(file: Path) -> dict[int, dict[str, Any]]:
    """By line. A loop that goes on after an error records a start too, which is left out."""
    starts: dict[int, dict[str, Any]] = {}
    previous, process = '', None
    with suppress(OSError):
        for number, line in lines_of(file):
            event = _event_in(line) if '"start"' in line else {}
            if event.get('config') is False and event['action'] == 'start':
                goes_back = event['iter'] + 1 < _event_in(previous).get('iter', 0)
                if goes_back or event.get('process') != process:
                    starts[number], process = event, event.get('process')
            previous = line
    return starts


def _event_in(line: str) -> dict[str, Any]:
    """Empty for a bad line, which is named when the run is read."""
    with suppress(ValueError):
        return checked_fields(parse_event(line))
    return {}
