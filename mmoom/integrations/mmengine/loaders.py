"""Make a Runner's loaders leave out the samples that can't be loaded, and keep file names."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler, worker_init_fn
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader, IterableDataset

from mmoom.batch.samples import Sample
from mmoom.data.loading import Collate, TolerantDataset, unpack
from mmoom.data.running_workers import RunningWorkers
from mmoom.integrations.mmengine.file_names import keeping_names, take_metainfo
from mmoom.integrations.mmengine.private import rewind, started_iterator
from mmoom.integrations.mmengine.runner import has_list_of_loaders, journal_of, loaders_of
from mmoom.integrations.mmengine.validation_samples import (
    Placing,
    ValidationSamples,
    without_places,
)
from mmoom.nonfinite.policy import SkipOptions
from mmoom.resume.batches import Batches
from mmoom.utils.torch_patches import (
    around_next,
    fetching_through,
    redirect,
    replace_around,
    stop_workers,
)


class Loaders:
    """Without `skip`, errors in loading reach the user."""

    def __init__(self, runner: Runner, skip: SkipOptions | None, cleanup: ExitStack) -> None:
        self._runner, self._skip, self._cleanup = runner, skip, cleanup
        self._unloaded: list[Sample] = []
        self._has_stepped = False
        self._is_training = True
        self._at_start = [runner.train_dataloader, *loaders_of(runner.val_loop)]
        self._replacement: DataLoader[Any] | None = None
        self._of_replacement = cleanup.enter_context(ExitStack())
        cleanup.callback(setattr, self, '_is_training', False)
        with journal_of(runner).optional('guard the loaders'):
            train, val = runner.train_loop, runner.val_loop
            if not skip or val is None or has_list_of_loaders(val):
                self._guard(train, keeping_names, self._next_training_batch)
                return
            self._val = ValidationSamples(runner, skip, cleanup)
            if getattr(val, 'dataloader', None) is getattr(train, 'dataloader', None):
                # Persistent workers serve both loops, so there can be only one guard.
                self._guard(train, keeping_names, self._next_shared_batch, is_placed=True)
            else:
                self._guard(train, keeping_names, self._next_training_batch)
                self._guard(val, lambda collate: collate, self._val.next_batch, is_placed=True)

    def follow(self) -> None:
        """A hook may have replaced the training loader, as progressive growing does."""
        loop, known = self._runner.train_loop, [*self._at_start, self._replacement]
        if not isinstance(loop.dataloader, DataLoader) or loop.dataloader in known:
            return
        self._of_replacement.close()  # or the last one's workers would stay
        self._replacement, self._cleanup = loop.dataloader, self._of_replacement
        with journal_of(self._runner).optional('guard the new loader'):
            self._guard(loop, keeping_names, self._next_training_batch)

    def unloaded(self) -> list[Sample]:
        """What the training loader has left out since the last step."""
        found, self._unloaded, self._has_stepped = self._unloaded, [], True
        return found

    def _guard(
        self, loop: BaseLoop, named: Callable[[Any], Any], around: Any, is_placed: bool = False
    ) -> None:
        loader = getattr(loop, 'dataloader', None)
        if not isinstance(loader, DataLoader):
            return
        has_indices = not isinstance(loader.dataset, IterableDataset)
        is_tolerant = bool(self._skip) and has_indices and loader.batch_sampler is not None
        if not is_tolerant and named(loader.collate_fn) is loader.collate_fn:
            return

        def dataset(own: Any) -> Any:
            return TolerantDataset(own) if is_tolerant else own

        def collate(own: Any) -> Any:
            if not is_tolerant:
                return named(own)
            return Placing(Collate(named(own))) if is_placed else Collate(named(own))

        around = around if is_tolerant else lambda fetch: fetch()
        self._cleanup.enter_context(fetching_through(loader, dataset, collate, around))
        # An earlier `train()` may have guarded it already.
        if (iterator := started_iterator(loop)) is None or replace_around(iterator, around):
            return
        if isinstance(iterator, Batches):
            iterator.load_with(dataset, collate)
            around_next(iterator, around)
            return
        if loader.num_workers and not self._has_stepped and _starts_alike(loader):
            _rewind(loader)
            stop_workers(loader)
            with torch.random.fork_rng(devices=[]):  # a new iterator draws a seed
                loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)
            return
        inner = None
        if not loader.num_workers:
            redirect(iterator, dataset, collate)
        elif is_tolerant:
            inner = RunningWorkers(loader, iterator, named(loader.collate_fn)).fetch
        around_next(iterator, around, inner)

    def _next_training_batch(self, fetch: Callable[[], Any]) -> Any:
        batch, unloaded = unpack(fetch())
        # Before its first step, a resumed loop fetches the batches that it has trained on.
        self._unloaded = [*self._unloaded, *unloaded] if self._has_stepped else unloaded
        # The iteration still takes place, so that the ranks and the schedule stay in step.
        return dict(inputs=[], data_samples=[]) if batch is None else batch

    def _next_shared_batch(self, fetch: Callable[[], Any]) -> Any:
        if self._is_training and not self._val.is_counting:
            return self._next_training_batch(lambda: without_places(fetch())[0])
        take_metainfo(batch := self._val.next_batch(fetch))
        return batch


def _starts_alike(loader: DataLoader[Any]) -> bool:
    """Would new workers get the same samples and random numbers as those that are running?"""
    is_seeded = getattr(loader.worker_init_fn, 'func', None) is worker_init_fn
    batches = loader.batch_sampler
    return (
        is_seeded
        and type(batches).__name__ in ('BatchSampler', 'AspectRatioBatchSampler')
        and type(getattr(batches, 'sampler', None)) in (DefaultSampler, InfiniteSampler)
    )


def _rewind(loader: DataLoader[Any]) -> None:
    batches: Any = loader.batch_sampler
    if isinstance(batches.sampler, InfiniteSampler):
        rewind(batches.sampler)
    # AspectRatioBatchSampler keeps the samples that wait for a batch of their shape.
    batches.__init__(batches.sampler, batches.batch_size, batches.drop_last)
