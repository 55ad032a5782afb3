"""Leave out the samples that can't be loaded, in workers too, and pass on their names."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from mmoom.batch.samples import Sample
from mmoom.data.files import FileTest, neighbours
from mmoom.rollback.forward_state import RandomState

_HOST = torch.device('cpu')


@dataclass
class _Unloaded:
    """Not a list or a dict, so that memory pinning leaves it unchanged."""

    samples: list[Sample]


class Fetched(NamedTuple):
    """`batch` is None if no sample of it was loaded."""

    batch: Any
    unloaded: list[Sample]


class TolerantDataset:
    """Stands in for a dataset, also where a worker's own code gets it from `get_worker_info`."""

    def __init__(self, dataset: Any) -> None:
        vars(self).update(_mmoom_dataset=dataset, _mmoom_test=FileTest())

    def __getitem__(self, index: Any) -> Any:
        return self._mmoom_load([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if (at_once := getattr(self._mmoom_dataset, '__getitems__', None)) is None:
            return self._mmoom_load(indices)
        try:
            return at_once(indices)
        except Exception as error:
            failure = error
        with suppress(Exception):
            items = self._mmoom_load(indices)
            if any(type(one) is _Unloaded for one in items):
                return items
        raise failure

    def _mmoom_load(self, indices: Sequence[Any]) -> list[Any]:
        start, items = RandomState(_HOST), []
        for place, index in enumerate(indices):
            try:
                items.append(self._mmoom_dataset[index])
                continue
            except Exception as error:
                failure = error
            with RandomState(_HOST).revisited():
                sample = self._mmoom_blame(index, failure, start, indices[:place])
            if sample is None:
                raise failure
            items.append(_Unloaded([sample]))
        return items

    def _mmoom_blame(
        self, index: Any, error: Exception, start: RandomState, earlier: Sequence[Any]
    ) -> Sample | None:
        dataset = self._mmoom_dataset

        def states() -> Iterator[RandomState]:
            """A mosaic picks its files at random. Keeping each sample's RNG state would be slow."""
            yield RandomState(_HOST)
            start.restore()
            for other in earlier:
                with suppress(Exception):
                    dataset[other]
            yield RandomState(_HOST)

        def load(which: Any) -> None:
            if which is index:  # another sample must not draw the same bad file
                state.restore()
            dataset[which]

        with suppress(Exception):  # if we can't tell, the user gets their own error
            others = [
                one for one in (*earlier[-1:], *neighbours(index, len(dataset))) if one != index
            ]
            for state in states():  # noqa: B007 (`load` uses it)
                if bad := self._mmoom_test.bad_file(load, index, error, others):
                    return Sample(bad.path or f'sample {index} of the dataset', flaws=[bad.flaw])
        return None

    def __len__(self) -> int:
        return len(self._mmoom_dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mmoom_dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._mmoom_dataset, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._mmoom_dataset)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TolerantDataset, (self._mmoom_dataset,)


@dataclass
class Collate:
    """A batch whose samples all loaded is as the loader's own function makes it."""

    collate: Callable[[Any], Any]

    def __call__(self, items: Any) -> Any:
        failed = [one for one in items if type(one) is _Unloaded] if type(items) is list else []
        if not failed:
            return self.collate(items)
        loaded = [one for one in items if type(one) is not _Unloaded]
        samples = [sample for one in failed for sample in one.samples]
        return [self.collate(loaded) if loaded else None, _Unloaded(samples)]


def unpack(batch: Any) -> Fetched:
    """Take apart what `Collate` made."""
    if type(batch) is list and len(batch) == 2 and type(batch[1]) is _Unloaded:
        return Fetched(batch[0], batch[1].samples)
    return Fetched(batch, [])
