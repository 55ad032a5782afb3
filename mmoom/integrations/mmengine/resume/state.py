"""What ResumeHook adds to a checkpoint. docs/events.md has the format."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Mapping

from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import Runner

from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.private import accumulation_steps, number_of_pass
from mmoom.integrations.mmengine.resume.progress import STEP, VALIDATION, Place, Progress
from mmoom.integrations.mmengine.runner import averages_of, journal_of, peers_of
from mmoom.resume.batches import Batches
from mmoom.resume.changes import Changes
from mmoom.resume.loader import ResumableLoader
from mmoom.resume.plain_data import MIB, Unstorable, decoded, encoded, loaded_rng, stored_rng
from mmoom.resume.rank_state import RankState, has_gradients
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.models import device_of
from mmoom.utils.text import listed

KEY = 'mmoom_resume'
VERSION = 1
# The most bytes of changed attributes. A mosaic's cache is in this process if there is no worker.
_LIMITS = dict(model=32 * MIB, data=512 * MIB, early_stopping=MIB, hooks=0)


@dataclass
class Stored:
    """later_hooks: those that were still to be called at `place.reached`, with these `metrics`.

    restarts: how often the run has restarted itself. ranks: each one's own state, or None.
    """

    place: Place
    by_epoch: bool
    pass_number: int
    later_hooks: list[str]
    metrics: dict[str, Any]
    restarts: int = 0
    ranks: list[Any] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        metrics = encoded(self.metrics, _LIMITS['model'])[0]
        return dict(vars(self), version=VERSION, place=asdict(self.place), metrics=metrics)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Stored:
        if data['version'] > VERSION:
            raise ValueError(f'it is of version {data["version"]}: upgrade mmoom')
        fields = {name: data[name] for name in cls.__dataclass_fields__}
        fields.update(place=Place(**data['place']), metrics=decoded(data['metrics']))
        return cls(**fields)


class RunnerState:
    """Build it when training starts. `loaders` has those of 'train' and 'val' that can be stored.

    running: the iterator from which the loop took its last batch.
    rng_before_batch: the RNG state from which that batch was loaded and trained on.
    """

    def __init__(
        self, runner: Runner, progress: Progress, loaders: Mapping[str, ResumableLoader]
    ) -> None:
        self._runner, self._progress, self._loaders = runner, progress, loaders
        self._peers, model = peers_of(runner), unwrapped(runner.model)
        self.device = device_of(model)
        self.running: Batches | None = None
        self.rng_before_batch = RandomState(self.device)
        self.has_restored_gradients = False
        modules = dict(model=model, **{f'ema{n}': one for n, one in enumerate(averages_of(runner))})
        self._rank = RankState(runner.model, modules, self._peers)
        loops = dict(dataset=runner.train_loop, val_dataset=runner.val_loop)
        datasets = {
            name: getattr(getattr(loop, 'dataloader', None), 'dataset', None)
            for name, loop in loops.items()
        }
        outside = [runner, runner.model, *modules.values(), *datasets.values()]
        stoppers = [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]
        # Another hook's flag may stand for work that this process has yet to do, so it stays.
        others = [hook for hook in runner.hooks if not _is_framework(hook)]
        self._changes = dict(
            model=Changes(modules, outside),
            data=Changes(datasets, outside),
            early_stopping=Changes(_by_name(stoppers), outside),
            hooks=Changes(_by_name([one for one in others if one not in stoppers]), outside),
        )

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
        later = self._hooks_after(saver)
        metrics = progress.arguments.get('metrics') if progress.stage == VALIDATION else None
        number = number_of_pass(self._runner.train_loop)
        return Stored(progress.place, progress.by_epoch, number, later, _plain(metrics), 0, ranks)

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
            differences += self._rank.restore(own)
            self.has_restored_gradients = any(map(has_gradients, ranks))
        else:
            lost = ', whose accumulated gradients are lost' * has_gradients(own)
            differences.append(f'there were {len(ranks)} ranks{lost}')
        names = [
            name
            for root, changes in self._changes.items()
            for name in changes.restore(own['attributes'][root], self.device)
        ]
        if names:
            differences.append(f'{listed(list(dict.fromkeys(names)), 8)} could not be restored')
        for phase in own['loaders'].keys() & self._loaders.keys():
            running, found = self._loaders[phase].restore(own['loaders'][phase], size / len(ranks))
            self.running = running or self.running
            differences += [one if phase == 'train' else f'in validation, {one}' for one in found]
        loaded_rng(own['rng'], self.device).restore()
        return differences

    def _own_state(self, leak: str) -> dict[str, Any]:
        progress, differences = self._progress, []
        is_in_pass = progress.place.reached == STEP or not progress.by_epoch
        running, is_stepping = self.running if is_in_pass else None, progress.is_stepping
        loaders = {}
        for phase, loader in self._loaders.items():
            try:
                loaders[phase] = loader.state(running if phase == 'train' else None, is_stepping)
            except Unstorable:
                differences.append(f"the indices that the {phase} sampler gives can't be stored")
        if 'train' not in self._loaders:
            differences.append("the training loader doesn't give its samples by index and in order")
        attributes = {
            root: changes.store(_LIMITS[root], leak=leak) for root, changes in self._changes.items()
        }
        if is_stepping and attributes['data'] and running and not running.worker_count:
            differences.append('the dataset has already seen the next batch')
        rng = self.rng_before_batch if is_stepping else RandomState(self.device)
        return dict(
            rng=stored_rng(rng), loaders=loaders, attributes=attributes, differences=differences
        )

    def _hooks_after(self, saver: Hook | None) -> list[str]:
        hooks, stage = self._runner.hooks, self._progress.place.reached
        if saver is None or self._progress.stage != stage:
            return []
        return [
            type(hook).__name__
            for hook in hooks[hooks.index(saver) + 1 :]
            if (isinstance(hook, EarlyStoppingHook) or not _is_framework(hook))
            and (stage in hook.get_triggered_stages() or stage in vars(hook))
        ]


def _is_framework(hook: Hook) -> bool:
    """The checkpoint has what these need."""
    return type(hook).__module__.partition('.')[0] in ('mmengine', 'mmoom')


def _by_name(hooks: list[Any]) -> dict[str, Any]:
    kinds = [type(hook).__name__ for hook in hooks]
    return {f'{kind}{kinds[:n].count(kind) or ""}': hooks[n] for n, kind in enumerate(kinds)}


def _plain(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    found = {}
    for name, value in (metrics or {}).items():
        try:
            found[name] = decoded(encoded(value)[0])
        except Unstorable:
            continue
    return found
