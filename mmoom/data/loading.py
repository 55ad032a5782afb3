"""Leave out the samples that can't be loaded, in workers too, and pass on their names."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

from mmoom.data.files import bad_file_behind
from mmoom.step.samples import Sample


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
        vars(self)['_mmoom_dataset'] = dataset

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._mmoom_dataset[index]
        except Exception as error:
            if (sample := _sample_behind(error, f'sample {index} of the dataset')) is None:
                raise
            return _Unloaded([sample])

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if at_once := getattr(self._mmoom_dataset, '__getitems__', None):
            try:
                return at_once(indices)
            except Exception as error:
                if _sample_behind(error, '') is None:
                    raise
        return [self[index] for index in indices]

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


def fetch_tolerantly(fetch: Callable[[], Any]) -> Fetched:
    try:
        batch = fetch()
    except StopIteration:
        raise
    except Exception as error:
        # Workers that mmoom could not replace lose the whole batch, and send only the error's text.
        is_from_a_worker = 'in DataLoader worker process' in str(error)
        if not is_from_a_worker or (sample := _sample_behind(error, '')) is None or not sample.file:
            raise
        return Fetched(None, [sample])
    if type(batch) is list and len(batch) == 2 and type(batch[1]) is _Unloaded:
        return Fetched(batch[0], batch[1].samples)
    return Fetched(batch, [])


def _sample_behind(error: Exception, unnamed: str) -> Sample | None:
    with suppress(Exception):  # if we can't tell, the user gets their own error
        if bad := bad_file_behind(error):
            return Sample(bad.path or unnamed, flaws=[bad.flaw])
    return None
