"""Copies that run beside the kernels, with no wait on the host.

torch's allocator reuses freed memory at once for later work on the same stream. So the kernels'
stream must wait for a copy before it reads the result, and before either end's memory is freed.
`record_stream` is no way out: the allocator would then hold any number of bytes until their copies
end, and when it is full it waits for them all and gives its cache back to the driver.
"""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import Any, ContextManager, Iterable

import torch
from torch import Tensor

from mmoom.utils.torch_private import outside_modes


class CopyStream:
    """On a device without streams, copies queue between the kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernels: Any = None
        self._copies: Any = None

    def begin(self) -> None:
        """The current stream is the kernels' from now on."""
        if self._device.type == 'cuda':
            with suppress(RuntimeError):
                self._copies = self._copies or torch.cuda.Stream(self._device)
                self._kernels = torch.cuda.current_stream(self._device)

    def is_on_kernels_stream(self) -> bool:
        if self._copies is None:
            return True
        return _handle(torch.cuda.current_stream(self._device)) == _handle(self._kernels)

    def after_kernels(self) -> ContextManager[Any]:
        """What is launched inside runs on the copies' stream, after all kernels launched so far."""
        if self._copies is None:
            return nullcontext()
        self._copies.wait_stream(self._kernels)
        return torch.cuda.stream(self._copies)

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Start to copy each (target, source). Return an event for `wait_for`."""
        with self.after_kernels(), outside_modes():
            for target, source in pairs:
                target.copy_(source, non_blocking=self._device.type == 'cuda')
        return None if self._copies is None else self._copies.record_event()

    def wait_for(self, event: Any) -> None:
        if event is not None:
            self._kernels.wait_event(event)

    def wait_for_all(self) -> None:
        if self._copies is not None:
            self._kernels.wait_stream(self._copies)

    def hand_over(self) -> None:
        """Let the current stream read what the kernels' stream has waited for."""
        if not self.is_on_kernels_stream():
            torch.cuda.current_stream(self._device).wait_stream(self._kernels)

    def allocate(self, size: int) -> Tensor:
        """Memory belongs to the stream that allocates it, and only the kernels' can reuse this."""
        with nullcontext() if self.is_on_kernels_stream() else torch.cuda.stream(self._kernels):
            return torch.empty(size, dtype=torch.uint8, device=self._device)


def _handle(stream: Any) -> int | None:
    return getattr(stream, 'cuda_stream', None)
