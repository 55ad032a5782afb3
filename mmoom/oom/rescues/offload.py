"""Move the tensors that forward saves to the host, and bring each back when backward needs it.

The oldest go first, since backward needs them last, and only as many as are over the allowance.
Whole storages are copied as bytes, so views, strides and with them the gradients stay the same.
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager, suppress
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from mmoom.memory.host_copies import copy_to_host
from mmoom.memory.host_limits import share_of_free_memory
from mmoom.utils.models import device_of
from mmoom.utils.tensors import is_strided, storages_of
from mmoom.utils.torch_private import is_shared, is_weight, storage_id, storage_of, version

_SMALLEST = 2**12  # bytes. Moving less costs more time than it is worth.
_HOST_SHARE = 0.75  # of the free memory. Dataloader workers need some too.


class Saved:
    """A tensor that is kept for backward. It notices a change in place, as autograd's own do."""

    def __init__(self, tensor: Tensor, block: _Block | None = None) -> None:
        self._version, self._block = version(tensor), block
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride()) if block else None
        self.alias = tensor.detach()  # it shares the version counter
        if block is not None:
            self.alias.data = tensor.new_empty(0)

    @property
    def was_changed(self) -> bool:
        return version(self.alias) != self._version

    def load(self) -> Tensor:
        if self.was_changed:
            raise RuntimeError(
                'one of the variables needed for gradient computation has been modified by an '
                'inplace operation.'
            )
        if self._block is None or self._layout is None:
            return self.alias
        return self.alias.new_empty(0).set_(self._block.owner.fetch(self._block), *self._layout)


class _Block:
    """One storage, however many saved tensors view it."""

    def __init__(self, storage: Any, owner: Offloader) -> None:
        self.storage, self.size, self.owner = storage, storage.nbytes(), owner
        self.on_host: Tensor | None = None
        self.key = storage_id(storage)

    def __del__(self) -> None:
        if self.storage is not None:
            self.owner.on_device -= self.size


class Offloader:
    """`moved` is the bytes that the last attempt sent to the host."""

    def __init__(self, model: nn.Module) -> None:
        self.moved = self.on_device = 0
        self._model, self._device = model, device_of(model)
        self._blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
        self._weights: set[int] = set()
        self._allowance: int | None = None
        self._host_room = self._pinned = self._most_pinned = 0
        self._stream: Any = None

    def host_room(self) -> int:
        """torch keeps pinned memory for later use, so what earlier steps took counts as room."""
        return int(share_of_free_memory() * _HOST_SHARE) + self._most_pinned

    @contextmanager
    def applied(self, allowance: int) -> Iterator[None]:
        """Keep about `allowance` bytes of saved tensors on the device. Backward must run inside."""
        self._weights = set(storages_of([*self._model.parameters(), *self._model.buffers()]))
        self._allowance, self._host_room = allowance, self.host_room()
        self.moved = self._pinned = 0
        if self._stream is None and self._device.type == 'cuda':
            with suppress(RuntimeError):  # without one, copies queue between the kernels
                self._stream = torch.cuda.Stream(self._device)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.save, Saved.load):
                yield
        finally:
            self._allowance = None
            self._most_pinned = max(self._most_pinned, self._pinned)

    def save(self, tensor: Tensor) -> Saved:
        """Outside `applied`, the tensor stays where it is."""
        is_plain = type(tensor) is Tensor and is_strided(tensor) and not tensor.is_conj()
        if self._allowance is None or not is_plain or tensor.is_neg() or is_weight(tensor):
            return Saved(tensor)
        storage = storage_of(tensor)
        key = storage_id(storage)
        if tensor.device != self._device or key in self._weights or storage.nbytes() < _SMALLEST:
            return Saved(tensor)
        if (block := self._blocks.get(key)) is None:
            block = self._blocks[key] = _Block(storage, self)
            self.on_device += block.size
        self._make_room(block)
        return Saved(tensor, block)

    def fetch(self, block: _Block) -> Any:
        self._make_room(block)
        if block.storage is None:
            assert block.on_host is not None
            if self._stream is not None:
                torch.cuda.current_stream(self._device).wait_stream(self._stream)
            block.storage = storage_of(block.on_host.to(self._device, non_blocking=True, copy=True))
            block.key = storage_id(block.storage)
            self._blocks[block.key] = block
            self.on_device += block.size
        return block.storage

    def _make_room(self, needed: _Block) -> None:
        if self._allowance is None or self.on_device <= self._allowance:
            return
        for block in list(self._blocks.values()):
            # Moving a storage that other code holds would free nothing, and it may still change.
            if block is not needed and not is_shared(block.storage):
                self._evict(block)
                if self.on_device <= self._allowance:
                    return

    def _evict(self, block: _Block) -> None:
        if block.on_host is None:
            pinned = 1 << (block.size - 1).bit_length()  # torch rounds up to a power of two
            if self._pinned + pinned > self._host_room:
                return
            data = torch.empty(0, dtype=torch.uint8, device=self._device).set_(block.storage)
            block.on_host = self._copy(data)
            self._pinned += pinned
            self.moved += block.size
        del self._blocks[block.key]
        block.storage = None
        self.on_device -= block.size

    def _copy(self, data: Tensor) -> Tensor:
        if self._stream is None:
            return copy_to_host(data)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        data.record_stream(self._stream)  # or the next kernel could get its memory during the copy
        with torch.cuda.stream(self._stream):
            return copy_to_host(data)
