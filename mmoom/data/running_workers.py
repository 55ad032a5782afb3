"""Workers that started before any hook ran lose a whole batch to one bad file. Load it again."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import Any, Callable

import torch

from mmoom.data.loading import Collate, TolerantDataset, unpack
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.torch_patches import recorded_indices


class RunningWorkers:
    """For a loader's iterator. `collate` is the loader's function, or one around it."""

    def __init__(self, loader: Any, iterator: Any, collate: Callable[[Any], Any]) -> None:
        self._loader, self._collate = loader, Collate(collate)
        self._dataset = TolerantDataset(loader.dataset)
        self._indices = recorded_indices(iterator)
        self._count = 0

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        number, self._count = self._count, self._count + 1
        try:
            return fetch()
        except StopIteration:
            raise
        except Exception as error:
            with suppress(Exception), RandomState(torch.device('cpu')).revisited():
                indices = self._indices.get(number) or self._first_indices(number, error)
                batch = self._collate(self._dataset.__getitems__(indices))
                if unpack(batch).unloaded:
                    return batch
            raise
        finally:
            self._indices.pop(number, None)

    def _first_indices(self, number: int, error: Exception) -> Any:
        """The workers had these before we could look. Most samplers give the same again."""
        indices = next(islice(self._loader.batch_sampler, number, None))
        try:
            for index in indices:
                self._loader.dataset[index]
        except Exception as again:
            return indices if type(again).__name__ in str(error).partition('\n')[0] else []
        return []
