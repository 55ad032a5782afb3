"""Say what a run is waiting for, when it waits far longer than usual. It ends nothing."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmoom.events.journal import Journal
from mmoom.resume.batches import Batches
from mmoom.resume.sample_names import name_of_sample
from mmoom.resume.workers import Activity

# NCCL gives up after 10 minutes. A first step or score may well take one.
_FIRST_TIME_SECONDS = 120.0
_LEAST_SECONDS = 15.0
_TIMES_THE_LONGEST = 3
_TALKING = ('/torch/distributed/', '/mmengine/dist/', '/mmoom/distributed/')


class Watchdog:
    """`journal` must be its own, since it writes from another thread."""

    def __init__(self, journal: Journal, has_peers: bool) -> None:
        self.journal, self._has_peers = journal, has_peers
        self.fetching: Batches | None = None
        self._now: tuple[Any, float] = (None, time.monotonic())
        self._longest: dict[Any, float] = {}
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name='mmoom watchdog', daemon=True)
        self._thread.start()

    def reach(self, place: Any, fetching: Batches | None = None) -> None:
        """The time until the next call is compared with earlier times from the same `place`."""
        (left, since), now = self._now, time.monotonic()
        self._longest[left] = max(now - since, self._longest.get(left, 0.0))
        self._now, self.fetching = (place, now), fetching

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.fetching = None

    def account(self) -> str:
        """What the training thread is doing now."""
        frames = traceback.extract_stack(sys._current_frames()[self._watched])[::-1]
        files = [Path(frame.filename).as_posix() for frame in frames]
        lines = ', called from '.join(f'{f.name} ({f.filename}:{f.lineno})' for f in frames[:3])
        if (batches := self.fetching) is not None and (activities := batches.activities()):
            workers = ' '.join(_account_of(one, batches) for one in activities)
            return f'waiting for the loader. {workers}'
        if batches is not None:
            return f'waiting for the loader, which has no workers. It is in {lines}.'
        if any(folder in file for file in files[:3] for folder in _TALKING):
            return f'waiting for other ranks, in {lines}.'
        if self._has_peers and any('/torch/autograd/' in file for file in files[:3]):
            return f'in backward, which also waits for other ranks: {lines}.'
        return f'in {lines}.'

    def _watch(self) -> None:
        reported = None
        while not self._closed.wait(1):
            place, since = now = self._now
            if reported is not None and now is not reported:
                self.journal.say(
                    f'the run goes on, after {since - reported[1]:.0f} s.',
                    self.journal.visible_level,
                )
                reported = None
            longest = self._longest.get(place)
            usual = _FIRST_TIME_SECONDS if longest is None else _TIMES_THE_LONGEST * longest
            seconds = time.monotonic() - since
            if reported is None and seconds > max(_LEAST_SECONDS, usual):
                reported = now
                with suppress(Exception):  # what it looks at may change under it
                    self._report(seconds, longest)

    def _report(self, seconds: float, longest: float | None) -> None:
        who = f'Rank {self.journal.rank}' if self._has_peers else 'The run'
        usual = '' if longest is None else f' Until now this took {longest:.2g} s at most.'
        message = f'no progress for {seconds:.0f} s.{usual} {who} is {self.account()}'
        self.journal.record(
            'hang', 'report', message, self.journal.visible_level, waited=round(seconds)
        )


def _account_of(activity: Activity, batches: Batches) -> str:
    indices = batches.indices_of(activity.batch)
    if activity.place is None or not indices:
        return (
            f'Worker {activity.worker} is between samples, in {activity.lines or "no known line"}.'
        )
    name = name_of_sample(batches.dataset, indices[activity.place])
    return f'Worker {activity.worker} is loading {name}, in {activity.lines or "no known line"}.'
