"""An iterator over a loader's batches, which outlives its workers and its process."""

from __future__ import annotations

import random
from contextlib import suppress
from typing import Any, Callable, Sequence

import torch

from mmoom.resume.changes import Changes, unstored_names
from mmoom.resume.passes import Pass
from mmoom.resume.private import draw_base_seed, in_this_process, index_sampler, loader_with
from mmoom.resume.workers import Activity, Workers


class Listener:
    """This one leaves a loader as it would be without mmoom."""

    def before_batch(self, batches: Batches) -> None:
        """The next batch's indices are known."""

    def after_last_batch(self) -> None:
        pass

    def while_waiting(self) -> None:
        """It may raise, and the iterator's state is then that from before the batch."""

    def replaces_workers(self, batches: Batches, deaths: Sequence[Activity]) -> bool:
        return False


class Relay:
    """Persistent workers outlast a run, so their listener is looked up each time."""

    listener = Listener()

    def while_waiting(self) -> None:
        self.listener.while_waiting()


class Batches:
    """It gives what torch's iterator would. Call `begin` or `take_up` first.

    `dataset` is the user's own, inside any stand-in that the loader has for now.
    """

    def __init__(self, loader: Any, dataset: Any, changes: Changes, relay: Relay) -> None:
        self.dataset, self.relay = dataset, relay
        self.worker_count = loader.num_workers
        self._sampler, self._changes = index_sampler(loader), changes
        self._loader = loader_with(loader, self._sampler)
        self._pass = Pass(self._sampler, changes)
        self._workers: Workers | None = None
        self._iterator: Any = None
        self._states: list[Any] = [None] * loader.num_workers
        self._last: tuple[Any, list[Any]] | None = None  # its indices, and the states before it
        self._base_seed = 0

    def begin(self, prefetches: bool = True) -> None:
        """Ask the sampler and the RNG in the order that torch does."""
        self._pass.begin()
        self._base_seed = draw_base_seed(self._loader.generator)
        if self.worker_count:
            self._pass.begin()
            if prefetches:
                self._start()

    def take_up(self, state: dict[str, Any]) -> list[str]:
        """Go on from `state`. Return what differs from the run that stored it."""
        differences = []
        self._base_seed = state['base_seed']
        if not self._pass.take_up(state['order']):
            differences.append(f'{_name_of(self._sampler)} gives the samples in another order')
        if len(state['workers']) == self.worker_count:
            self._states = list(state['workers'])
            if names := self.unstored_state():
                differences.append(f'the workers start without their {", ".join(names)}')
        else:
            differences.append(f'there were {len(state["workers"])} workers')
        return differences

    def skip(self, batches: int) -> None:
        self._stop()
        self._pass.skip(batches)

    def state(self, is_running: bool, before_last: bool = False) -> dict[str, Any]:
        """A pass that isn't running won't be taken up, but persistent workers go on."""
        last = self._last if before_last else None
        order = self._pass.state(last[:1] if last else ())
        return dict(
            order=order if is_running else dict(order, moments=[]),
            workers=list(last[1] if last else self._states),
            base_seed=self._base_seed,
        )

    def unstored_state(self) -> list[str]:
        """What the workers have changed in their datasets, and new workers will lack."""
        stored = [state['attributes'] for state in self._states if state is not None]
        names = [['own state'] if one is None else unstored_names(one) for one in stored]
        return sorted({name for some in names for name in some})

    def load_with(self, dataset: Callable[[Any], Any], collate: Callable[[Any], Any]) -> None:
        """From the next batch on, use `dataset(its own)` and `collate(its own)`."""
        self._stop()
        own = vars(self._loader)
        own.update(dataset=dataset(own['dataset']), collate_fn=collate(own['collate_fn']))

    @property
    def next_number(self) -> int:
        return self._pass.taken

    def indices_of(self, number: int) -> list[Any]:
        """Empty unless that batch is being loaded, from a list of indices."""
        ahead, place = self._pass.ahead, number - self._pass.taken
        return ahead[place] if 0 <= place < len(ahead) and type(ahead[place]) is list else []

    def replace(self, number: int, places: Sequence[int]) -> bool:
        """Put other samples in these places of a batch, which so keeps its size."""
        indices = self.indices_of(number)
        if not indices or not all(hasattr(index, '__index__') for index in indices):
            return False
        size, chance = len(self.dataset), random.Random(str((number, indices)))
        picked = chance.sample(range(size), min(size, len(indices) + len(places)))
        others = [index for index in picked if index not in indices] or picked
        self._stop()
        self._pass.ahead[number - self._pass.taken] = [
            others[places.index(place) % len(others)] if place in places else index
            for place, index in enumerate(indices)
        ]
        return True

    def activities(self) -> list[Activity]:
        return [] if self._workers is None else self._workers.activities()

    def __iter__(self) -> Batches:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        return self._next_data()

    def __getattr__(self, name: str) -> Any:
        """Some hooks reach into torch's iterator, as for `_shutdown_workers`."""
        return getattr(vars(self).get('_iterator'), name)

    def _next_data(self) -> Any:
        if self._pass.has_next():
            self.relay.listener.before_batch(self)
        else:
            self.relay.listener.after_last_batch()
            if self._iterator is None:
                raise StopIteration
        return self._take()

    def _reset(self, loader: Any) -> None:
        """A loader with persistent workers calls it for each pass after the first."""
        # The workers finish the batches that they were given, and draw random numbers for them.
        self._pass.abandon()
        for _ in range(len(self._pass.ahead)):
            with suppress(Exception):
                self._take()
        self._pass, self._last = Pass(self._sampler, self._changes).begin(), None
        if self._workers is None:
            self._start()
            return
        try:
            self._workers.start_pass(self._pass)
        except Exception:
            if not self._replace_workers():
                raise

    def _take(self) -> Any:
        while True:
            if self._iterator is None:
                self._start()
            try:
                batch = next(self._iterator)
                break
            except StopIteration:
                raise
            except Exception:
                if not self._replace_workers():
                    self._pass.skip(self._pass.taken + bool(self._pass.ahead))  # as torch does
                    raise
        worker = self._pass.taken % max(1, self.worker_count)
        self._last = self._pass.take(), list(self._states)
        if self.worker_count:
            batch, carried = batch
            self._states[worker] = carried.state
        return batch

    def _replace_workers(self) -> bool:
        """All of them, since a dead one may have left their common queue locked."""
        deaths = [] if self._workers is None else self._workers.deaths()
        if not deaths or not self.relay.listener.replaces_workers(self, deaths):
            return False
        self._stop()
        return True

    def _start(self) -> None:
        unused = torch.Generator(torch.empty(0).device)  # so that torch's own draw changes nothing
        loader = loader_with(self._loader, _Indices(self._pass), generator=unused)
        if self.worker_count:
            start = self._pass, self._base_seed, self._states
            self._workers = Workers(loader, self.dataset, *start, self.relay.while_waiting)
        self._iterator = self._workers.iterator if self._workers else in_this_process(loader)

    def _stop(self) -> None:
        workers, self._workers, self._iterator = self._workers, None, None
        if workers is not None:
            workers.kill()


class _Indices:
    def __init__(self, batches: Pass) -> None:
        self._batches = batches

    def __iter__(self) -> Any:
        return (indices for _, indices in self._batches.numbered())


def _name_of(sampler: Any) -> str:
    is_torchs = type(sampler).__name__ == 'BatchSampler'
    return type(sampler.sampler if is_torchs else sampler).__name__
