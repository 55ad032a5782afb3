"""Count the bytes of live tensors, and refuse to go over a limit, on any device."""

from __future__ import annotations

import weakref
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mmoom.utils.patching import patched
from mmoom.utils.tensors import is_strided, storages_of
from mmoom.utils.torch_private import OperatorMode, local_shard, storage_id, storage_of
from mmoom.utils.units import format_bytes

# Finding freed tensors takes a pass over all of them, so the peak is kept to this resolution.
_PEAK_STEP = 1.01
_FROM_PYTHON_DATA = torch.ops.aten.lift_fresh.default


class TensorMeter(OperatorMode):
    """Sees what operators return while it is entered, but not their scratch space."""

    def __init__(self, limit: float = float('inf')) -> None:
        super().__init__()
        self.limit = limit
        self.peak = 0
        self._live: dict[int, tuple[StorageWeakRef, int]] = {}
        self._at_most = 0
        self._resized: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> Any:
        resize = torch.UntypedStorage.resize_

        def metered(storage: Any, size: int) -> Any:
            return self._resize(resize, storage, size)

        self._workarounds.enter_context(patched(torch.UntypedStorage, 'resize_', metered))
        return super().__enter__()

    def in_use(self) -> int:
        for key, storage in self._resized.items():  # maybe again, while the meter was off
            self._live[key] = StorageWeakRef(storage), storage.nbytes()
        self._live = {key: entry for key, entry in self._live.items() if not entry[0].expired()}
        self._at_most = sum(size for _, size in self._live.values())
        return self._at_most

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Count tensors that were made elsewhere."""
        for key, storage in storages_of(tensors).items():
            if key not in self._live:
                self._add(key, storage)

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        new = {k: s for k, s in _storages_in((result,)).items() if k not in self._live}
        if not new:
            return result
        if operator is not _FROM_PYTHON_DATA:
            for key in _storages_in((*args, *kwargs.values())):  # a view allocates nothing
                new.pop(key, None)
        try:
            self._make_room_for(sum(storage.nbytes() for storage in new.values()))
        except RuntimeError:
            del result, new
            raise
        for key, storage in new.items():
            self._add(key, storage)
        return result

    def _resize(self, resize: Any, storage: Any, size: int) -> Any:
        """No operator shows it. FSDP fills and frees its gathered weights in this way."""
        if (key := storage_id(storage)) in self._live:
            self._make_room_for(growth := max(0, size - storage.nbytes()))
            self._resized[key] = storage
            self._at_most += growth
        return resize(storage, size)

    def _make_room_for(self, wanted: int) -> None:
        if wanted and self._at_most + wanted > min(self.limit, self.peak * _PEAK_STEP):
            in_use = self.in_use()
            if in_use + wanted > self.limit:
                raise RuntimeError(
                    f'CPU out of memory. Tried to allocate {format_bytes(wanted)} with '
                    f'{format_bytes(in_use)} of tensors in use; memory_limit allows '
                    f'{format_bytes(self.limit)}.'
                )
            self.peak = max(self.peak, in_use + wanted)

    def _add(self, key: int, storage: Any) -> None:
        self._live[key] = StorageWeakRef(storage), storage.nbytes()
        self._at_most += storage.nbytes()


def _storages_in(values: Iterable[Any]) -> dict[int, Any]:
    """As `storages_of(tensors_in(values))`, which is too slow to run for every operator."""
    found = {}
    for value in values:
        if isinstance(value, Tensor):
            if is_strided(shard := local_shard(value)):
                storage = storage_of(shard)
                found[storage_id(storage)] = storage
        elif isinstance(value, (list, tuple)):
            found.update(_storages_in(value))
    return found
