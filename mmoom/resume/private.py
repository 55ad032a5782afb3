"""Every private name of torch that resuming uses. A test fails when one moves."""

from __future__ import annotations

import copy
from multiprocessing.connection import wait
from typing import Any, Callable, ContextManager, Iterable

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from mmoom.utils.patching import patched, patched_method
from mmoom.utils.torch_private import own_attributes

_SECONDS_BETWEEN_LOOKS = 0.2


def unsaved_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that its `state_dict` lacks. `training` is left out, since the loop sets it."""
    saved = {*module._parameters.keys(), *persistent_buffers(module), 'training'}
    return {name: value for name, value in own_attributes(module).items() if name not in saved}


def persistent_buffers(module: nn.Module) -> list[str]:
    names = module._buffers.keys()
    return [name for name in names if name not in module._non_persistent_buffers_set]


def is_plain_loader(loader: Any) -> bool:
    """Does torch's own code give its batches, by their indices and in order?"""
    methods = ('__iter__', '_get_iterator')
    return (
        all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in methods)
        and not isinstance(loader.dataset, IterableDataset)
        and getattr(loader, 'in_order', True)
    )


def making_iterators(loader: DataLoader[Any], make: Callable[[], Any]) -> ContextManager[None]:
    return patched_method(loader, '_get_iterator', make)


def persistent_iterator(loader: Any) -> Any:
    return getattr(loader, '_iterator', None)


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def loader_with(loader: DataLoader[Any], indices: Iterable[Any], **settings: Any) -> Any:
    """A copy that takes its batches' indices from `indices`. A loader refuses to be changed."""
    changed = copy.copy(loader)
    source = 'sampler' if loader.batch_sampler is None else 'batch_sampler'
    vars(changed).update(settings, _iterator=None, **{source: indices})
    return changed


def draw_base_seed(generator: torch.Generator | None) -> int:
    """As a new iterator does."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def in_this_process(loader: DataLoader[Any]) -> Any:
    return _SingleProcessDataLoaderIter(loader)


def ignoring_dead_workers(is_ignored: Callable[[], bool]) -> ContextManager[None]:
    """torch raises from a signal handler, at any line, when a worker of any loader dies."""
    check = signal_handling._error_if_any_worker_fails

    def gate() -> None:
        if WorkerIterator.is_waiting or not is_ignored():
            check()

    return patched(signal_handling, '_error_if_any_worker_fails', gate)


class WorkerIterator(_MultiProcessingDataLoaderIter):
    """torch's iterator, whose dead workers raise only while it waits for them.

    base_seed: it replaces the one that torch draws. first_worker: it gets the first batch.
    """

    is_waiting = False
    _base_seed: Any = property(lambda self: self._seed, lambda self, drawn: None)

    def __init__(
        self, loader: Any, base_seed: int, first_worker: int, while_waiting: Callable[[], None]
    ) -> None:
        self._seed, self._turns_to_skip = base_seed, first_worker
        self._while_waiting = while_waiting
        super().__init__(loader)
        signal_handling._remove_worker_pids(id(self))
        self._worker_pids_set = False

    @property
    def processes(self) -> list[Any]:
        return [] if self._shutdown else self._workers

    def dead_workers(self) -> list[int]:
        """A worker's connections break a moment before it is seen to end."""
        ended = wait([one.sentinel for one in self.processes], _SECONDS_BETWEEN_LOOKS)
        for one in self.processes:
            one.join(1 if one.sentinel in ended else 0)
        return [number for number, one in enumerate(self.processes) if one.exitcode is not None]

    def start_pass(self, loader: Any) -> None:
        self._turns_to_skip = 0
        self._reset(loader)

    def kill(self) -> Callable[[], None]:
        """Return the rest of the clean-up, which may wait for ever on half a message."""
        for one in self.processes:
            one.kill()
        for one in self.processes:
            one.join(1)
        self._worker_result_queue.cancel_join_thread()
        return self._shutdown_workers

    def _next_index(self) -> Any:
        for _ in range(self._turns_to_skip):
            next(self._worker_queue_idx_cycle)
        self._turns_to_skip = 0
        return super()._next_index()

    def _try_get_data(self, timeout: float = _SECONDS_BETWEEN_LOOKS) -> Any:
        self._while_waiting()
        # Only the signal handler's error ends a read of a message that a dead worker cut off.
        signal_handling._set_worker_pids(id(self), tuple(one.pid for one in self.processes))
        try:
            WorkerIterator.is_waiting = True
            if dead := [one.pid for one in self._workers if one.exitcode is not None]:
                raise RuntimeError(f'DataLoader worker (pid {dead[0]}) exited unexpectedly')
            return super()._try_get_data(timeout)
        finally:
            signal_handling._remove_worker_pids(id(self))
            WorkerIterator.is_waiting = False
