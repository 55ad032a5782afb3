"""A loader's workers, whose batches carry the state from which a new worker can go on."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from mmoom.resume.changes import Changed, Changes
from mmoom.resume.passes import HOST, Pass
from mmoom.resume.plain_data import MIB, loaded_rng, stored_rng
from mmoom.resume.private import WorkerIterator, loader_with
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.processes import innermost_lines

_CARRIED_BYTES = MIB // 4
# Looking for changed attributes takes milliseconds, so after the first batches it is done rarely.
_BATCHES_BETWEEN_SEARCHES = 64
# Its default is to be ignored, so it can't kill a worker that isn't ready for it.
_ASK_FOR_STACK = getattr(signal, 'SIGURG', None)
_NO_SAMPLE = -1


class Activity(NamedTuple):
    """What a worker was doing. `place` is its sample's in the batch, or None between samples."""

    worker: int
    batch: int
    place: int | None
    lines: str
    exit_code: int | None = None


@dataclass
class Carried:
    """Not a list or a dict, so that memory pinning leaves it unchanged."""

    state: dict[str, Any]


class Workers:
    """`states` has one that each worker carried, or None for a worker that starts anew.

    `dataset` is the user's own, inside any stand-in that the loader has.
    """

    def __init__(
        self,
        loader: Any,
        dataset: Any,
        batches: Pass,
        base_seed: int,
        states: Sequence[Any],
        while_waiting: Callable[[], None],
    ) -> None:
        self._progress = multiprocessing.RawArray('q', [_NO_SAMPLE] * 2 * len(states))
        self._stacks, to_stacks = multiprocessing.Pipe(duplex=False)
        self._tasks = _Tasks(batches)
        start = _Start(loader.worker_init_fn, dataset, list(states), self._progress, to_stacks)
        collate = _Collate(loader.collate_fn)
        self._loader = loader_with(loader, self._tasks, worker_init_fn=start, collate_fn=collate)
        first = batches.taken % len(states)
        self.iterator = WorkerIterator(self._loader, base_seed, first, while_waiting)

    def start_pass(self, batches: Pass) -> None:
        self._tasks.batches = batches
        self.iterator.start_pass(self._loader)

    def deaths(self) -> list[Activity]:
        dead = self.iterator.dead_workers()
        lines = self._read_stack(0) if dead else ''
        return [self._activity(number, lines) for number in dead]

    def activities(self) -> list[Activity]:
        """Another thread may ask for them while this one waits."""
        found = []
        for number, process in enumerate(self.iterator.processes):
            if _ASK_FOR_STACK is not None:
                with suppress(OSError):
                    os.kill(process.pid, _ASK_FOR_STACK)
            found.append(self._activity(number, self._read_stack(0.2)))
        return found

    def kill(self) -> None:
        threading.Thread(target=self.iterator.kill(), daemon=True).start()

    def _activity(self, number: int, lines: str) -> Activity:
        batch, place = self._progress[2 * number : 2 * number + 2]
        exit_code = self.iterator.processes[number].exitcode
        return Activity(number, batch, None if place == _NO_SAMPLE else place, lines, exit_code)

    def _read_stack(self, seconds: float) -> str:
        text = b''
        while _ASK_FOR_STACK is not None and self._stacks.poll(0.02 if text else seconds):
            text += os.read(self._stacks.fileno(), 2**16)
        return innermost_lines(text.decode(errors='replace'))


@dataclass
class _Tasks:
    batches: Pass

    def __iter__(self) -> Iterator[Any]:
        for number, indices in self.batches.numbered():
            if type(indices) is list:
                indices = _Indices(indices)
                indices.batch = number
            yield indices


class _Indices(list):
    """As a worker goes through them, it shows the training process which one it has come to."""

    batch = 0

    def __iter__(self) -> Iterator[Any]:
        for place, index in enumerate(super().__iter__()):
            if _THIS_WORKER is not None:
                _THIS_WORKER.show(self.batch, place)
            yield index
        if _THIS_WORKER is not None:
            _THIS_WORKER.show(self.batch, _NO_SAMPLE)


@dataclass
class _Start:
    own_start: Callable[[int], None] | None
    dataset: Any
    states: list[Any]
    progress: Any
    stacks: Any

    def __call__(self, number: int) -> None:
        global _THIS_WORKER
        _THIS_WORKER = worker = _Worker(number, self.progress)
        if _ASK_FOR_STACK is not None:
            faulthandler.disable()
            faulthandler.enable(self.stacks.fileno(), all_threads=False)
            faulthandler.register(_ASK_FOR_STACK, self.stacks.fileno(), all_threads=False)
        if self.own_start is not None:
            self.own_start(number)
        worker.take_up(self.dataset, self.states[number])


@dataclass
class _Collate:
    collate: Callable[[Any], Any]

    def __call__(self, items: Any) -> list[Any]:
        assert _THIS_WORKER is not None
        return [self.collate(items), Carried(_THIS_WORKER.state())]


class _Worker:
    """Lives in a worker's process."""

    def __init__(self, number: int, progress: Any) -> None:
        self._progress, self._slot = progress, slice(2 * number, 2 * number + 2)
        self._changes: Changes | None = None
        self._changed: list[Changed] = []
        self._batches = 0

    def show(self, batch: int, place: int) -> None:
        self._progress[self._slot] = batch, place

    def take_up(self, dataset: Any, state: dict[str, Any] | None) -> None:
        with suppress(Exception):  # `state` then says that its attributes are unknown
            changes = Changes(dict(dataset=dataset))
            changes.restore((state and state['attributes']) or {})
            self._changes = changes
        if state is not None:
            loaded_rng(state['rng'], HOST).restore()

    def state(self) -> dict[str, Any]:
        self._batches += 1
        attributes = None
        with suppress(Exception):
            assert self._changes is not None
            is_power_of_two = self._batches & (self._batches - 1) == 0
            if is_power_of_two or self._batches % _BATCHES_BETWEEN_SEARCHES == 0:
                self._changed = self._changes.find()
            attributes = self._changes.store(_CARRIED_BYTES, self._changed)
        return dict(rng=stored_rng(RandomState(HOST)), attributes=attributes)


_THIS_WORKER: _Worker | None = None
