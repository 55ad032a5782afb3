"""The event record: JSON lines, one file per rank. docs/events.md describes the format."""

from __future__ import annotations

import json
import math
import time
from pathlib import Path
from typing import Any, BinaryIO, Iterator

from mmoom.utils.trees import map_children

VERSION = 1
MAX_FILE_BYTES = 32 * 2**20
# Kept free for the events that say why a run ended.
_RESERVE_BYTES = 2**20


class EventFile:
    """Appends events to `<folder>/events_rank<N>.jsonl`, up to MAX_FILE_BYTES."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.path = folder / f'events_rank{rank}.jsonl'
        self.rank = rank
        self._file: BinaryIO | None = None
        self._size = 0
        self._line_may_be_cut = False

    def write(self, kind: str, phase: str, iteration: int, action: str, **details: Any) -> None:
        """Raises OSError if the disk is full, or the file has reached its size limit."""
        event = dict(
            version=VERSION,
            kind=kind,
            phase=phase,
            iter=iteration,
            rank=self.rank,
            action=action,
            time=round(time.time(), 3),
            **details,
        )
        line = json.dumps(_strict(event), default=str).encode() + b'\n'
        limit = MAX_FILE_BYTES - (0 if action in ('stop', 'end') else _RESERVE_BYTES)
        # Opening is slow on a network disk, so the frequent points of curves share a handle.
        # Other events reopen the file: it may have moved, and other hosts see data after a close.
        is_point = action == 'sample'
        if not is_point:
            self._close()
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open('ab')
            self._size = self._file.tell()
        file = self._file
        try:
            if self._size + len(line) > limit:
                raise OSError(f'{self.path} has reached its limit of {MAX_FILE_BYTES >> 20} MiB')
            # After a partial write, start a new line, so that this event stays readable.
            start, self._line_may_be_cut = b'\n' if self._line_may_be_cut else b'', True
            self._size += file.write(start + line)
            file.flush()
            self._line_may_be_cut = False
        finally:
            if not is_point or self._line_may_be_cut:
                self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _file=None)  # a Guard may be deep-copied, and a file can't be

    def __del__(self) -> None:
        self._close()


class NewerFormat(ValueError):
    """An event that only a later mmoom can read."""


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's events, skipping other lines, such as those cut by a kill or a full disk."""
    for _, line in numbered_lines(path):
        try:
            event = parse_event(line)
        except NewerFormat as error:
            raise NewerFormat(f'{path}: {error}.') from None
        except ValueError:
            continue
        yield event


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank."""
    with path.open(encoding='utf-8-sig', errors='replace', newline='\n') as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())


def parse_event(line: str) -> dict[str, Any]:
    """Raises ValueError with the reason, if the line is no event that this mmoom can read."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError('it is cut off, or not readable as JSON') from error
    if not isinstance(event, dict) or not isinstance(event.get('version'), int):
        raise ValueError('it is not an mmoom event')
    if event['version'] > VERSION:
        raise NewerFormat(f'its format is newer than version {VERSION}. Upgrade mmoom')
    return event


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return map_children(_strict, value)
