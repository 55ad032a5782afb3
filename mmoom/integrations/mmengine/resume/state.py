"""What ResumeHook adds to a checkpoint. docs/events.md has the format."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Mapping

from mmengine.hooks import CheckpointHook, Hook, ProfilerHook
from mmengine.runner import Runner

from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.private import (
    accumulation_steps,
    number_of_pass,
    set_iteration_count,
)
from mmoom.integrations.mmengine.resume.loaders import RunnerLoaders
from mmoom.integrations.mmengine.resume.objects import RunnerObjects
from mmoom.integrations.mmengine.resume.progress import STEP, VALIDATION, Place, Progress
from mmoom.integrations.mmengine.runner import averages_of, journal_of, peers_of, wrappers_of
from mmoom.resume.plain_data import MIB, Unstorable, decoded, encoded, loaded_rng, stored_rng
from mmoom.resume.rank_state import RankState, has_gradients
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.models import device_of
from mmoom.utils.text import listed

KEY = 'mmoom_resume'
VERSION = 1


@dataclass
class Stored:
    """later_hooks: those that were still to be called at `place.reached`, with these `metrics`.

    switch_epochs: at their start, hooks replaced a part of the model or the data.
    restarts: how often the run has restarted itself. ranks: each one's own state, or None.
    """

    place: Place
    by_epoch: bool
    pass_number: int
    later_hooks: list[str]
    metrics: dict[str, Any]
    switch_epochs: list[int]
    max_iters: int
    ranks: list[Any]
    restarts: int = 0

    def as_data(self) -> dict[str, Any]:
        metrics = encoded(self.metrics, 32 * MIB)[0]
        return dict(vars(self), version=VERSION, place=asdict(self.place), metrics=metrics)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Stored:
        if data['version'] > VERSION:
            raise ValueError(f'it is of version {data["version"]}: upgrade mmoom')
        fields = {name: data[name] for name in cls.__dataclass_fields__}
        fields.update(place=Place(**data['place']), metrics=decoded(data['metrics']))
        return cls(**fields)


class RunnerState:
    """Build it when training starts.

    rng_before_batch: the RNG state from which the last batch was loaded and trained on.
    """

    def __init__(self, runner: Runner, progress: Progress, loaders: RunnerLoaders) -> None:
        self._runner, self._progress, self._loaders = runner, progress, loaders
        self._peers, model = peers_of(runner), unwrapped(runner.model)
        self.device = device_of(model)
        self.rng_before_batch = RandomState(self.device)
        self.has_restored_gradients = False
        modules = dict(model=model, **{f'ema{n}': one for n, one in enumerate(averages_of(runner))})
        self._rank = RankState(runner.model, modules, self._peers)
        self.objects = RunnerObjects(runner, modules)

    def collect(self, saver: Hook | None = None, leak: str = '') -> Stored | None:
        """All ranks call it together, and rank 0 gets it. `saver` is the hook that is saving."""
        journal, progress = journal_of(self._runner), self._progress
        checksums, own = {}, None
        with journal.optional("compare the ranks' tensors"):
            checksums = self._rank.checksums()
        with journal.optional("note the order of DDP's buckets"):
            has_updated = progress.place.iteration >= accumulation_steps(self._runner.optim_wrapper)
            if has_updated and not progress.is_stepping:
                self._rank.note_bucket_order()
        first = self._peers.gather(checksums if self._peers.rank == 0 else {})[0]
        with journal.optional('store what an exact resume needs'):
            own = dict(self._own_state(leak), **self._rank.state(checksums, first))
        if not (ranks := self._peers.collect(own)):
            return None
        return Stored(
            progress.place,
            progress.by_epoch,
            number_of_pass(self._runner.train_loop),
            self._hooks_after(saver),
            _plain(progress.arguments.get('metrics') if progress.stage == VALIDATION else None),
            sorted(set(self.objects.switches.values())),
            self._runner.max_iters,
            ranks,
        )

    def restore(self, stored: Stored) -> list[str]:
        """All ranks call it together. Return what differs from the run that stored it."""
        ranks, size = stored.ranks, self._peers.size
        if None in ranks:
            return ["a rank couldn't store its state"]
        is_alike = len(ranks) == size
        own = ranks[self._peers.rank if is_alike else 0]
        differences = list(own['differences'])
        if stored.later_hooks and stored.place.reached == STEP:
            differences.append(f'{listed(stored.later_hooks)} had not yet run for the last step')
        if is_alike:
            accumulates = any(accumulation_steps(one) > 1 for one in wrappers_of(self._runner))
            differences += self._rank.restore(own, accumulates)
            self.has_restored_gradients = any(map(has_gradients, ranks))
        else:
            lost = ', whose accumulated gradients are lost' * has_gradients(own)
            differences.append(f'there were {len(ranks)} ranks{lost}')
        if is_alike and stored.max_iters != self._runner.max_iters:
            differences.append(f'the schedulers were set up for {stored.max_iters:,} iterations')
        # mmengine sets this count for a single optimizer, but not for several.
        for wrapper, count in zip(wrappers_of(self._runner), own['batches_counted']):
            set_iteration_count(wrapper, count)
        differences += self.objects.restore(own['objects'], self.device)
        differences += self._loaders.restore(own['loaders'], size / len(ranks))
        loaded_rng(own['rng'], self.device).restore()
        return differences

    def _own_state(self, leak: str) -> dict[str, Any]:
        is_stepping, running = self._progress.is_stepping, self._loaders.running
        differences: list[str] = []
        objects = self.objects.state(leak, differences)
        if self._loaders.has_new_training_loader:
            # With their state back, the hook would take its work for done, and make no loader.
            objects.update(data={}, hooks={})
        if is_stepping and objects['data'] and running and not running.worker_count:
            differences.append('the dataset has already seen the next batch')
        return dict(
            rng=stored_rng(self.rng_before_batch if is_stepping else RandomState(self.device)),
            loaders=self._loaders.state(self._progress, differences),
            objects=objects,
            batches_counted=[wrapper.inner_count for wrapper in wrappers_of(self._runner)],
            differences=differences,
        )

    def _hooks_after(self, saver: Hook | None) -> list[str]:
        hooks, stage = self._runner.hooks, self._progress.place.reached
        if saver is None or self._progress.stage != stage:
            return []
        return [
            type(hook).__name__
            for hook in hooks[hooks.index(saver) + 1 :]
            if not isinstance(hook, (CheckpointHook, ProfilerHook))
            and not type(hook).__module__.startswith('mmoom.')
            and (stage in hook.get_triggered_stages() or stage in vars(hook))
        ]


def _plain(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    found = {}
    for name, value in (metrics or {}).items():
        try:
            found[name] = decoded(encoded(value)[0])
        except Unstorable:
            continue
    return found
