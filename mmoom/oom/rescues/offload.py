"""Move the tensors that forward saves to the host, and bring each back when backward needs it.

The oldest go first, since backward needs them last, and only as many as are over the allowance.
Whole storages are copied as bytes, so views, strides and with them the gradients stay the same.
Copies start early in both passes, and the bytes in flight count against the allowance.
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from mmoom.memory.copy_stream import CopyStream
from mmoom.memory.host_copies import copy_to_host, room_to_pin
from mmoom.memory.pinned_pool import Piece, PinnedPool
from mmoom.utils.models import device_of, eager_modules
from mmoom.utils.patching import wrapped_forwards
from mmoom.utils.tensors import is_strided, storages_of
from mmoom.utils.torch_private import is_shared, is_weight, storage_id, storage_of, version

_SMALLEST = 2**12  # bytes. Moving less costs more time than it is worth.
_LARGEST_SLAB = 2**26  # bytes. Other ranks pin too, so the host's room is read again after each.
_BLOCKS_AHEAD = 2  # in forward: one is being copied, and the next waits in the queue
_SAVED_TOGETHER = 4  # an operator's backward may load its tensors in any order


class Saved:
    """A tensor that is kept for backward. It notices a change in place, as autograd's own do."""

    def __init__(self, tensor: Tensor, block: _Block | None = None, turn: int = 0) -> None:
        self._version, self._block, self._turn = version(tensor), block, turn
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
        storage = self._block.owner.fetch(self._block, self._turn)
        return self.alias.new_empty(0).set_(storage, *self._layout)


class _Block:
    """One storage, however many saved tensors view it. `turn` is that of the first."""

    def __init__(self, storage: Any, owner: Offloader, turn: int) -> None:
        self.storage, self.size, self.owner, self.turn = storage, storage.nbytes(), owner, turn
        self.on_host: list[Piece] = []
        self.has_left = False

    def __del__(self) -> None:
        if self.storage is not None:
            self.owner.on_device -= self.size


class Offloader:
    """`moved` is the bytes that the last attempt took off the device."""

    def __init__(self, model: nn.Module) -> None:
        self.moved = self.on_device = 0
        self._model, self._device = model, device_of(model)
        self._stream, self._pool = CopyStream(self._device), PinnedPool()
        self._weights: set[int] = set()
        self._allowance: int | None = None
        self._largest = 0
        self._host_is_full = False
        self._turns: list[weakref.ref[_Block]] = []  # each saved tensor's block, in forward's order
        self._unsent: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
        self._resident: weakref.WeakSet[_Block] = weakref.WeakSet()
        # With each one's event. This keeps their memory until the kernels have waited for it.
        self._in_flight: dict[_Block, Any] = {}

    def host_room(self) -> int:
        return self._pool.size + room_to_pin()

    @contextmanager
    def applied(self, allowance: int) -> Iterator[None]:
        """Keep about `allowance` bytes of saved tensors on the device. Backward must run inside."""
        self._weights = set(storages_of([*self._model.parameters(), *self._model.buffers()]))
        self._stream.begin()
        self._allowance, self._host_is_full = allowance, False
        self.moved = self._largest = 0
        modules = eager_modules(self._model).items()
        in_place = {name: one for name, one in modules if vars(one).get('inplace') is True}
        hooks = torch.autograd.graph.saved_tensors_hooks(self.save, Saved.load)
        try:
            with hooks, wrapped_forwards(in_place, self._call_with_room):
                yield
        finally:
            self._allowance = None
            with suppress(RuntimeError):  # a ruined device has raised its error already
                self._stream.wait_for_all()
            self._in_flight.clear()
            self._turns.clear()

    def save(self, tensor: Tensor) -> Saved:
        """Outside `applied`, the tensor stays where it is."""
        is_plain = type(tensor) is Tensor and is_strided(tensor) and not tensor.is_conj()
        if self._allowance is None or not is_plain or tensor.is_neg() or is_weight(tensor):
            return Saved(tensor)
        storage = storage_of(tensor)
        key = storage_id(storage)
        if tensor.device != self._device or key in self._weights or storage.nbytes() < _SMALLEST:
            return Saved(tensor)
        if not self._stream.is_on_kernels_stream():  # the copies don't wait for the model's own
            return Saved(tensor)
        turn = len(self._turns)
        if (block := self._unsent.get(key)) is None:
            block = self._unsent[key] = _Block(storage, self, turn)
            self._resident.add(block)
            self.on_device += block.size
            self._largest = max(self._largest, block.size)
        self._turns.append(weakref.ref(block))
        self._make_room(block, self._allowance, ahead=_BLOCKS_AHEAD * self._largest)
        return Saved(tensor, block, turn)

    def fetch(self, block: _Block, turn: int) -> Any:
        is_away = block.storage is None
        if self._allowance is not None:
            self._make_room(block, self._allowance - block.size * is_away)
        if is_away:
            self._bring_back(block)
        self._wait_for(block)
        self._stream.hand_over()
        if self._allowance is not None:
            self._fetch_ahead(turn, self._allowance)
        return block.storage

    def _call_with_room(
        self, name: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """An activation that works in place copies its input before it saves it."""
        if self._allowance is not None:
            self._make_room(None, self._allowance)
        return forward(*args, **kwargs)

    def _make_room(self, needed: _Block | None, limit: int, ahead: int = 0) -> None:
        """Keep at most `limit` bytes, and start to copy the `ahead` bytes that would go next."""
        staying = self.on_device
        if staying <= limit - ahead:
            return
        for block in sorted(self._resident, key=lambda block: block.turn):
            # Moving a storage that other code holds would free nothing, and it may still change.
            if block is needed or is_shared(block.storage):
                continue
            if block.on_host or self._send(block):
                staying -= block.size
                if self.on_device > limit:
                    self._drop(block)
                if staying <= limit - ahead:
                    return

    def _fetch_ahead(self, turn: int, limit: int) -> None:
        """Backward loads tensors in about the opposite order to that in which they were saved."""
        for reference in reversed(self._turns[: turn + _SAVED_TOGETHER]):
            if (block := reference()) is not None and block.storage is None:
                if self.on_device + block.size > limit:
                    return
                self._bring_back(block)

    def _send(self, block: _Block) -> bool:
        """Start its copy to the host, if there is room."""
        data = torch.empty(0, dtype=torch.uint8, device=self._device).set_(block.storage)
        if not self._grow_pool_for(data):
            return False
        pieces = self._pool.take(block.size)
        self._in_flight[block] = self._stream.copy((p.memory, p.part_of(data)) for p in pieces)
        block.on_host = pieces
        del self._unsent[storage_id(block.storage)]
        return True

    def _grow_pool_for(self, data: Tensor) -> bool:
        while missing := self._pool.missing(data.numel()):
            if self._host_is_full:
                return False
            if (room := room_to_pin()) < missing:
                self._host_is_full = True
                self._stream.wait_for_all()  # a slab may be reading `data`, which now gets no event
                return False
            # torch pins a power of two in any case. A slab starts as a copy of that many bytes.
            size = 1 << min(data.numel(), room, _LARGEST_SLAB).bit_length() - 1
            with self._stream.after_kernels():
                self._pool.add(copy_to_host(data[:size]))
        return True

    def _drop(self, block: _Block) -> None:
        self._wait_for(block)
        self._resident.remove(block)
        self.on_device -= block.size
        self.moved += 0 if block.has_left else block.size
        block.storage, block.has_left = None, True

    def _bring_back(self, block: _Block) -> None:
        data = self._stream.allocate(block.size)
        pairs = ((piece.part_of(data), piece.memory) for piece in block.on_host)
        self._in_flight[block] = self._stream.copy(pairs)
        block.storage = storage_of(data)
        self._resident.add(block)
        self.on_device += block.size

    def _wait_for(self, block: _Block) -> None:
        self._stream.wait_for(self._in_flight.pop(block, None))
