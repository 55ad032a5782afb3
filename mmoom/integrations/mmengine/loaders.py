"""Make a Runner's loaders leave out the samples that can't be loaded, and keep file names."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from typing import Any, Callable

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler, worker_init_fn
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader, IterableDataset

from mmoom.data.loading import Collate, Fetched, TolerantDataset, fetch_tolerantly
from mmoom.data.messages import CHECK_ADVICE, account_of
from mmoom.integrations.mmengine.file_names import keeping_names
from mmoom.integrations.mmengine.private import rewind, started_iterator
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.nonfinite.policy import SkipOptions
from mmoom.step.samples import Sample, as_event
from mmoom.step.skip_limit import SkipLimit
from mmoom.utils.torch_private import around_next, fetching_through, redirect, stop_workers


class Loaders:
    """Without `skip`, errors in loading reach the user."""

    def __init__(self, runner: Runner, skip: SkipOptions | None, cleanup: ExitStack) -> None:
        self._runner, self._skip, self._cleanup = runner, skip, cleanup
        self._unloaded: list[Sample] = []
        self._has_stepped = False
        self._val_batches = 0
        with journal_of(runner).optional('guard the loaders'):
            self._guard(runner.train_loop, keeping_names, self._next_training_batch)
            if skip and runner.val_loop is not None:
                self._val_limit = SkipLimit(skip.max_consecutive, skip.max_share)
                self._guard(runner.val_loop, lambda collate: collate, self._next_validation_batch)

    def unloaded(self) -> list[Sample]:
        """What the training loader has left out since the last step."""
        found, self._unloaded, self._has_stepped = self._unloaded, [], True
        return found

    def _guard(self, loop: BaseLoop, named: Callable[[Any], Any], around: Any) -> None:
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
            return Collate(named(own)) if is_tolerant else named(own)

        around = around if is_tolerant else lambda fetch: fetch()
        self._cleanup.enter_context(fetching_through(loader, dataset, collate, around))
        if (iterator := started_iterator(loop)) is None:
            return
        if loader.num_workers and _starts_alike(loader):
            _rewind(loader)
            stop_workers(loader)
            with torch.random.fork_rng(devices=[]):  # a new iterator draws a seed
                loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)
            return
        if not loader.num_workers:
            redirect(iterator, dataset, collate)
        around_next(iterator, around)

    def _next_training_batch(self, fetch: Callable[[], Any]) -> Any:
        batch, unloaded = fetch_tolerantly(fetch)
        # Before its first step, a resumed loop fetches the batches that it has trained on.
        self._unloaded = [*self._unloaded, *unloaded] if self._has_stepped else unloaded
        # The iteration still takes place, so that the ranks and the schedule stay in step.
        return dict(inputs=[], data_samples=[]) if batch is None else batch

    def _next_validation_batch(self, fetch: Callable[[], Any]) -> Any:
        while True:
            try:
                fetched = fetch_tolerantly(fetch)
            except StopIteration:
                self._val_batches = 0
                raise
            self._val_limit.add(lost=bool(fetched.unloaded))
            if fetched.unloaded:
                self._report_validation(fetched)
            self._val_batches += 1
            if fetched.batch is not None:
                return fetched.batch

    def _report_validation(self, fetched: Fetched) -> None:
        journal = journal_of(self._runner, 'val', self._val_batches)
        for sample in fetched.unloaded:
            sample.rank = journal.rank
        account, samples = account_of(fetched.unloaded), as_event(fetched.unloaded)
        if excess := self._val_limit.excess():
            message = f'Validation stopped, since {excess} had a bad sample. {account}'
            raise journal.stop('data', f'{message} {CHECK_ADVICE}', samples=samples)
        message = f'validation goes on without a bad sample, so its metrics differ. {account}'
        level = logging.ERROR if journal.rank else logging.WARNING  # other ranks show only errors
        journal.record('data', 'leave_out', message, level, samples=samples)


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
