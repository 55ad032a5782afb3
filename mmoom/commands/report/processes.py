"""Find the event files in a folder, and join the processes that continue each other."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

from mmoom.commands.report.fields import checked_fields
from mmoom.events.file import MAX_FILE_BYTES, numbered_lines, parse_event

_LARGEST_FILE = 8 * MAX_FILE_BYTES
_OF_A_WORK_FOLDER = '*/mmoom/events*.jsonl'


@dataclass
class Process:
    """One start of a run, on all its ranks. It has a log folder of its own.

    continues: the log folder of the process before it.
    resumed_after: the iterations that its checkpoint had trained.
    """

    folder: Path
    files: list[Path] = field(default_factory=list)
    continues: str | None = None
    resumed_after: int = 0

    @property
    def name(self) -> str:
        return (self.folder.parent if self.folder.name == 'mmoom' else self.folder).name


def find_chains(path: Path) -> list[list[Process]]:
    """Each run's processes, oldest first. One event file is read by itself."""
    if path.is_file():
        return [[Process(path.parent, [path])]]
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
        processes.setdefault(file.parent, Process(file.parent)).files.append(file)
    for process in processes.values():
        _read_resume(process)
    chains = _chains_of(processes)
    return [chain for chain in chains if any(asked_for.intersection(one.files) for one in chain)]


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
    with suppress(OSError):  # a bad file or line is named when the run is read
        for _, line in lines_of(file):
            with suppress(ValueError):
                event = checked_fields(parse_event(line)) if '"continues"' in line else {}
                if event.get('kind') == 'resume':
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
