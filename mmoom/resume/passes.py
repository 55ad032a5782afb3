"""One pass over a sampler, which a new process can take up without loading any sample."""

from __future__ import annotations

from collections import deque
from itertools import count, islice
from typing import Any, Iterator

import torch

from mmoom.resume.changes import Changes
from mmoom.resume.plain_data import MIB, decoded, encoded, fingerprint, loaded_rng, stored_rng
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.patching import patched

HOST = torch.device('cpu')
SAMPLER_BYTES = 16 * MIB
_END = object()


class Pass:
    """`taken` batches have been given out. `ahead` has the indices of those drawn after them.

    `changes` watches the sampler.
    """

    def __init__(self, sampler: Any, changes: Changes) -> None:
        self.taken = 0
        self.ahead: deque[Any] = deque()
        self._sampler, self._changes = sampler, changes
        self._order: Iterator[Any] = iter(())
        self._drawn = self._samples = 0
        self._last: Any = None
        # A sampler may shuffle when it is asked for an iterator, or for its first index.
        self._moments: list[Any] = []

    def begin(self) -> Pass:
        self._moments = [self._moment()]
        self._order = iter(self._sampler)
        return self

    def abandon(self) -> None:
        self._order, self._moments = iter(()), []

    def has_next(self) -> bool:
        return bool(self.ahead) or self._draw()

    def take(self) -> Any:
        self.taken += 1
        return self.ahead.popleft()

    def skip(self, batches: int) -> None:
        while self.taken < batches and self.has_next():
            self.take()

    def numbered(self) -> Iterator[tuple[int, Any]]:
        """The batches that haven't been taken. They stay in `ahead` until they are."""
        for number in count(self.taken):
            if number - self.taken == len(self.ahead) and not self._draw():
                return
            yield number, self.ahead[number - self.taken]

    def state(self, put_back: tuple[Any, ...] = ()) -> dict[str, Any]:
        """`put_back` has the indices of the last batch, if that has not been trained on."""
        return dict(
            taken=self.taken - len(put_back),
            ahead=encoded([*put_back, *self.ahead], SAMPLER_BYTES)[0],
            drawn=self._drawn,
            samples=self._samples,
            last=encoded(self._last, SAMPLER_BYTES)[0],
            buckets=_waiting_in_buckets(self._sampler),
            moments=list(self._moments),
        )

    def take_up(self, state: dict[str, Any]) -> bool:
        """Draw the same batches again. Return whether the sampler gave the same."""
        self.taken, self.ahead = state['taken'], deque(decoded(state['ahead']))
        self._moments = list(state['moments'])
        if not self._moments:
            return True
        self._drawn, self._samples = state['drawn'], state['samples']
        self._last = decoded(state['last'])
        with RandomState(HOST).revisited():
            self._go_back_to(self._moments[0])
            self._order = iter(self._sampler)
            if not self._drawn:
                return True
            self._go_back_to(self._moments[1])
            if state['buckets'] is not None:
                self._order = _from_buckets(self._sampler, self._samples, state['buckets'])
                return True
            last = next(islice(self._order, self._drawn - 1, None), None)
        return fingerprint(last) == fingerprint(self._last)

    def _draw(self) -> bool:
        if len(self._moments) == 1:
            self._moments.append(self._moment())
        indices: Any = next(self._order, _END)
        if indices is _END:
            return False
        # Some batch samplers empty the list that they gave.
        self._last = indices = list(indices) if type(indices) is list else indices
        self._drawn += 1
        self._samples += len(indices) if type(indices) is list else 1
        self.ahead.append(indices)
        return True

    def _moment(self) -> Any:
        return stored_rng(RandomState(HOST)), self._changes.store(SAMPLER_BYTES)

    def _go_back_to(self, moment: Any) -> None:
        loaded_rng(moment[0], HOST).restore()
        self._changes.restore(moment[1])


def _waiting_in_buckets(batches: Any) -> list[list[int]] | None:
    """mmdet's AspectRatioBatchSampler reads each sample's record, so replaying it is slow.

    None if it is another sampler, or has come to the batches that it makes of the leftovers.
    """
    inner = type(getattr(batches, 'sampler', None)).__module__
    if type(batches).__name__ != 'AspectRatioBatchSampler' or not inner.startswith('mmengine.'):
        return None
    buckets = getattr(batches, '_aspect_ratio_buckets', ())
    waiting = [list(bucket) * (len(bucket) < batches.batch_size) for bucket in buckets]
    return waiting if waiting != list(buckets) else None  # the last batch is still in its bucket


def _from_buckets(batches: Any, samples: int, waiting: list[list[int]]) -> Iterator[Any]:
    """`samples` have gone into batches so far."""
    batches._aspect_ratio_buckets = [list(bucket) for bucket in waiting]
    rest = _Rest(batches.sampler, samples + sum(map(len, waiting)))
    with patched(batches, 'sampler', rest):
        order = iter(batches)
        first = list(islice(order, 1))
    yield from first
    yield from order


class _Rest:
    def __init__(self, sampler: Any, start: int) -> None:
        self.dataset, self._indices = sampler.dataset, islice(sampler, start, None)

    def __iter__(self) -> Iterator[Any]:
        return self._indices
