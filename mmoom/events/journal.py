"""What a run tells its user: a line for people in the log, and an event for programs."""

from __future__ import annotations

import copy
import logging
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from mmoom.errors import TrainingStopped
from mmoom.events.advice import Advice
from mmoom.events.file import EventFile
from mmoom.events.types import Event, with_code
from mmoom.utils.processes import this_process

# Curves get this many points each time the run doubles in length.
_POINTS_PER_DOUBLING = 128


class Journal:
    """The caller updates `phase` and `iteration`. Iterations count from 1, as logs do.

    has_config: the run has MMEngine's config and hooks, so advice may name them.
    """

    def __init__(
        self, logger: logging.Logger, folder: Path | None, rank: int = 0, has_config: bool = True
    ) -> None:
        self.phase = 'train'
        self.iteration = 0
        self.rank, self.has_config = rank, has_config
        self.actions: Counter[str] = Counter()
        self.advice = Advice(has_config=has_config)
        self.is_running = False
        self._listeners: list[Callable[[Event, int], None]] = []
        self._logger = logger
        self._file = None if folder is None else EventFile(folder, rank)
        self._failed_tasks: set[str] = set()
        self._unwritten = 0
        self._steps: Counter[str] = Counter()
        self._last_counted: dict[str, int] = {}

    @property
    def visible_level(self) -> int:
        """For a warning that only this rank gives. Ranks other than 0 show only errors."""
        return logging.ERROR if self.rank else logging.WARNING

    def say(self, message: str, level: int = logging.INFO) -> None:
        self._logger.log(level, f'mmoom: {message}')

    def record(
        self, kind: str, action: str, message: str, level: int = logging.WARNING, **details: Any
    ) -> None:
        """Log an event and write it to the file. events/types.py says what each type means."""
        self.actions[action] += 1
        self.say(with_code(message, dict(details, kind=kind, action=action)), level)
        self._write(kind, action, message=message, **details)
        event = dict(details, kind=kind, action=action, phase=self.phase, iter=self.iteration)
        for listener in self._listeners:
            listener(dict(event, message=message), level)

    @contextmanager
    def telling(self, listener: Callable[[Event, int], None]) -> Iterator[None]:
        """It gets each event that is logged, with its level in the log."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def count_step(self, code: str) -> None:
        """Count each step of a kind that gets an event only the first time."""
        is_retry = self.phase == 'train' and self._last_counted.get(code) == self.iteration
        self._last_counted[code] = self.iteration if self.phase == 'train' else 0
        self._steps[code] += not is_retry

    def plot(self, kind: str, **values: float) -> None:
        """Add a point to a curve. Points get rarer: a million iterations give about 1,900."""
        stride = 1 << max(0, (self.iteration // _POINTS_PER_DOUBLING).bit_length() - 1)
        if self.iteration % stride == 0:
            self._write(kind, 'sample', **values)

    def stop(self, kind: str, message: str, **details: Any) -> TrainingStopped:
        """Record why the run ends, and return the error for the caller to raise."""
        self.record(kind, 'stop', message, logging.ERROR, **details)
        error = TrainingStopped(with_code(message, dict(details, kind=kind, action='stop')), kind)
        error.recorded_by.add(id(self))
        return error

    def note_start(self) -> None:
        self.is_running = True
        with self.optional("record the run's start"):
            self._write('run', 'start', process=this_process(), config=self.has_config)

    def note_end(self, error: BaseException | None, is_seen: bool = True) -> None:
        """The traceback tells the user, so the log gets no line. `is_seen`: it isn't inferred."""
        self.is_running = False
        with self.optional("record the run's end"):
            self._write('run', 'end', seen=is_seen, unwritten=self._unwritten, **_ending(error))

    def has_file(self) -> bool:
        return self._file is not None and self._file.path.exists()

    def conclude(self, everyones: Sequence[Advice]) -> None:
        """The log's last lines, from each rank's `advice`."""
        with self.optional('say what to do next'):
            advice = copy.deepcopy(everyones[0])
            for other in everyones[1:]:
                advice.merge(other)
            advice.stop = ''  # it has just been logged, and the traceback ends with it
            has_steps = bool(advice.next_steps())
            if lines := ['what to do next:'] * has_steps + list(advice.lines()):
                if advice.is_restart:
                    lines.append('`mmoom report WORK_DIR` also covers the run before its restart.')
                self.say('\n'.join(lines), logging.WARNING if has_steps else logging.INFO)

    @contextmanager
    def recording_stops(self) -> Iterator[None]:
        """Record a TrainingStopped from code that has no journal, such as for a lost rank."""
        try:
            yield
        except TrainingStopped as error:
            self.note_stop(error)
            raise

    def note_stop(self, error: TrainingStopped) -> None:
        if id(self) not in error.recorded_by:
            error.recorded_by.add(id(self))
            self.record(error.kind, 'stop', str(error), logging.ERROR)

    @contextmanager
    def optional(self, task: str) -> Iterator[None]:
        """Run a diagnostic whose failure must not end the training. Each task warns once."""
        try:
            yield
        except TrainingStopped:
            raise
        except Exception as error:
            self._note_failure(task, error)

    def _note_failure(self, task: str, error: Exception) -> None:
        if task not in self._failed_tasks:
            self._failed_tasks.add(task)
            self.say(f'could not {task} ({error!r}). Training goes on.', logging.WARNING)

    def _write(self, kind: str, action: str, **details: Any) -> None:
        with self.optional('gather advice'):
            event = dict(details, kind=kind, action=action, phase=self.phase, iter=self.iteration)
            self.advice.add(event)
        if self._steps and kind in ('loss', 'run'):
            details['steps'] = dict(self._steps)
        if self._file is not None:
            try:
                self._file.write(kind, self.phase, self.iteration, action, **details)
            except Exception as error:
                self._unwritten += action != 'sample'
                self._note_failure('write an event', error)


def _ending(error: BaseException | None) -> dict[str, str]:
    if error is None:
        return dict(how='finished')
    if isinstance(error, TrainingStopped):
        return dict(how='stopped')
    text = ''.join(traceback.format_exception_only(type(error), error)).strip()[:1000]
    for frame, line in list(traceback.walk_tb(error.__traceback__))[-1:]:
        text += f' ({frame.f_code.co_filename}, line {line})'
    return dict(how='crashed' if isinstance(error, Exception) else 'interrupted', error=text)
