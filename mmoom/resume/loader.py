"""Make a DataLoader give iterators that can be stored, and store what lasts between them."""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from mmoom.resume.batches import Batches, Listener, Relay
from mmoom.resume.changes import Changes
from mmoom.resume.passes import SAMPLER_BYTES
from mmoom.resume.private import index_sampler, making_iterators, persistent_iterator
from mmoom.utils.torch_patches import stop_workers


class ResumableLoader:
    """Without `prefetches`, workers start at the first batch: a checkpoint may be loaded before."""

    def __init__(self, loader: DataLoader[Any], prefetches: bool = True) -> None:
        self._loader, self._dataset, self._prefetches = loader, loader.dataset, prefetches
        generator = SimpleNamespace(generator=loader.generator)
        roots = dict(sampler=index_sampler(loader), loader=generator)
        # With no seed in the config, each process draws another.
        self._changes = Changes(roots, outside=[loader.dataset], always=['seed'])
        self._relay = Relay()
        if isinstance(earlier := persistent_iterator(loader), Batches):
            self._relay = earlier.relay
        self._is_restoring = False
        self._patch = ExitStack()
        self._patch.enter_context(making_iterators(loader, self._make))

    def listen(self, listener: Listener) -> None:
        self._relay.listener, self._prefetches = listener, True

    def close(self) -> None:
        self._relay.listener = Listener()
        self._patch.close()

    def state(self, running: Batches | None = None, before_last: bool = False) -> dict[str, Any]:
        """`running` is the iterator whose pass the loop is in. See `Batches.state`."""
        batches = running or persistent_iterator(self._loader)
        is_ours, is_running = isinstance(batches, Batches), running is not None
        return dict(
            shape=self._shape(),
            worker_seed=self._worker_settings().get('seed'),
            sampler=self._changes.store(SAMPLER_BYTES),
            is_running=is_running,
            batches=batches.state(is_running, before_last) if is_ours else None,
        )

    def restore(
        self, state: dict[str, Any], ranks_grew_by: float = 1.0
    ) -> tuple[Batches | None, list[str]]:
        """Return the iterator of the pass that was running, if one was, and what differs."""
        if 'seed' in self._worker_settings() and state['worker_seed'] is not None:
            self._worker_settings()['seed'] = state['worker_seed']
        stored, before, now = state['batches'], state['shape'], self._shape()
        differences = []
        if before != now:
            differences.append(
                'there were {samples} samples in batches of {batch}'.format(**before)
            )
        is_alike, is_running = before == now and ranks_grew_by == 1, state['is_running']
        if not (is_running and is_alike):  # or `take_up` restores the sampler
            moments = stored['order']['moments'] if is_running else ()
            if names := self._changes.restore(moments[0][1] if moments else state['sampler']):
                differences.append(f'the sampler starts without its {", ".join(names)}')
            if not is_running and self._changes.holds_a_running_iterator():
                differences.append('the sampler starts again from its first order')
        if stored is None or not (is_alike or is_running):
            return None, differences
        batches = self._unstarted()
        if is_alike:
            differences += batches.take_up(stored)
        else:
            batches.begin(prefetches=False)
            grown = ranks_grew_by * (now['batch'] or 1) / (before['batch'] or 1)
            batches.skip(round(stored['order']['taken'] / grown))
        return batches if is_running else None, differences

    def _unstarted(self) -> Batches:
        """Through the loader, so that it gets the other hooks' wrappers, and can be persistent."""
        stop_workers(self._loader)
        self._is_restoring = True
        try:
            batches = iter(self._loader)
        finally:
            self._is_restoring = False
        assert isinstance(batches, Batches)
        return batches

    def _make(self) -> Batches:
        batches = Batches(self._loader, self._dataset, self._changes, self._relay)
        if not self._is_restoring:
            batches.begin(self._prefetches)
        return batches

    def _shape(self) -> dict[str, Any]:
        batch = getattr(self._loader.batch_sampler, 'batch_size', None)
        return dict(samples=len(self._dataset), batch=batch)  # type: ignore[arg-type]

    def _worker_settings(self) -> dict[str, Any]:
        """mmengine gives the seed to `worker_init_fn` through a `functools.partial`."""
        return getattr(self._loader.worker_init_fn, 'keywords', {})
