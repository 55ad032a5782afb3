"""Streams, events and a clock. Kernels compute at once, but each takes its place in a queue.

The host is taken to be infinitely fast, so all work that it hasn't waited for is still running.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

_SHORTEST = 1e-9  # seconds, so that no two pieces of work on a stream end together
_POLL = 1e-6


@dataclass
class Progress:
    """A point in time, and up to which time each stream's work is known to be over by then."""

    time: float = 0.0
    finished: dict[int, float] = field(default_factory=dict)

    def follow(self, other: Progress) -> None:
        self.time = max(self.time, other.time)
        for stream, time in list(other.finished.items()):
            self.finished[stream] = max(time, self.finished.get(stream, 0.0))

    def is_after(self, stream: int, time: float) -> bool:
        return self.finished.get(stream, 0.0) >= time


@dataclass
class Timeline:
    """Speeds are in bytes a second. A kernel's bytes are those of its arguments and results.

    copying: the seconds of all copies between the host and the device.
    stalled: the seconds that the default stream has waited for other streams, or for its copies.
    races: None unless they are looked for.
    """

    device_speed: float = 800e9
    link_speed: float = 25e9
    copying: float = 0.0
    stalled: float = 0.0
    races: list[str] | None = None
    host: Progress = field(default_factory=Progress)
    after_host_waits: Callable[[], None] | None = None


timeline = Timeline()
_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
_numbers = itertools.count()
_thread = threading.local()


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.cuda_stream, self.progress = next(_numbers), Progress()
        _streams.add(self)

    def run_kernel(self, size: int) -> None:
        self._run(size / timeline.device_speed)

    def run_copy(self, size: int) -> None:
        seconds = size / timeline.link_speed
        timeline.copying += seconds
        timeline.stalled += seconds if self is DEFAULT else 0
        self._run(seconds)

    def is_after(self, stream: int, time: float) -> bool:
        return self.progress.is_after(stream, time) or timeline.host.is_after(stream, time)

    def wait_event(self, event: Event) -> None:
        if self is DEFAULT:
            timeline.stalled += max(0.0, event.progress.time - self._start())
        self.progress.follow(event.progress)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        _host_waits(self.progress)

    def _start(self) -> float:
        return max(self.progress.time, timeline.host.time)

    def _run(self, seconds: float) -> None:
        end = self._start() + max(seconds, _SHORTEST)
        self.progress.time = self.progress.finished[self.cuda_stream] = end


DEFAULT = Stream()


class Event:
    def __init__(self, enable_timing: bool = False, **_: Any) -> None:
        self.progress, self._has_timing = Progress(), enable_timing

    def record(self, stream: Stream | None = None) -> None:
        self.progress = Progress(timeline.host.time)
        self.progress.follow((stream or current_stream()).progress)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    @property
    def is_over(self) -> bool:
        return self.progress.time <= timeline.host.time

    def query(self) -> bool:
        timeline.host.time += _POLL  # or a loop that polls would never end
        if self.is_over:
            self.synchronize()
        return self.is_over

    def synchronize(self) -> None:
        _host_waits(self.progress)

    def elapsed_time(self, end: Event) -> float:
        if not (self._has_timing and end._has_timing and self.is_over and end.is_over):
            raise RuntimeError('Both events must be completed, and have timing enabled.')
        return (end.progress.time - self.progress.time) * 1e3


def current_stream(device: Any = None) -> Stream:
    return getattr(_thread, 'stream', DEFAULT)


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    before = current_stream()
    _thread.stream = stream or before
    try:
        yield
    finally:
        _thread.stream = before


def synchronize() -> None:
    for stream in list(_streams):
        stream.synchronize()


def _host_waits(progress: Progress) -> None:
    timeline.host.follow(progress)
    if timeline.after_host_waits:
        timeline.after_host_waits()


class Uses:
    """The work on one allocation. Two streams must be ordered unless both only read it."""

    def __init__(self) -> None:
        self.home = current_stream()
        self.recorded: list[Stream] = []  # by `record_stream`
        # The allocator hands out memory that its stream's earlier work may still be using.
        number = self.home.cuda_stream
        self._written = number, self.home.progress.finished.get(number, 0.0)
        self._latest = dict([self._written])

    def note(self, stream: Stream, kernel: str, writes: bool) -> None:
        earlier = self._latest.items() if writes else [self._written]
        if not all(stream.is_after(*use) for use in earlier):
            _note_race(f'{kernel} {"writes" if writes else "reads"} memory')
        self._latest[stream.cuda_stream] = stream.progress.time
        if writes:
            self._written = stream.cuda_stream, stream.progress.time

    def free(self) -> list[Event]:
        """Return the events that the allocator waits for, before it reuses the memory."""
        if len(self._latest) > 1:
            for stream in self.recorded:
                self._latest.pop(stream.cuda_stream, None)
            if not all(self.home.is_after(*use) for use in self._latest.items()):
                _note_race('memory is freed')
        return [stream.record_event() for stream in self.recorded if stream is not self.home]


def _note_race(what: str) -> None:
    if timeline.races is not None:
        timeline.races.append(f'{what} that another stream may still be using')
