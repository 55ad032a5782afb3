"""Store the loaders of a Runner's loops, also one that a hook puts in place of the first."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.runner import BaseLoop, Runner

from mmoom.integrations.mmengine.private import rewind
from mmoom.integrations.mmengine.resume.early_loader import resumable_loader_of
from mmoom.integrations.mmengine.resume.progress import STEP, Progress
from mmoom.integrations.mmengine.runner import loaders_of, numbered
from mmoom.resume.batches import Batches, Listener
from mmoom.resume.loader import ResumableLoader
from mmoom.resume.plain_data import Unstorable
from mmoom.resume.private import persistent_iterator


class RunnerLoaders:
    """`running` is the iterator from which the training loop took its last batch."""

    def __init__(self, runner: Runner, listener: Listener, cleanup: ExitStack) -> None:
        self.running: Batches | None = None
        self._runner, self._listener = runner, listener
        self._seen: dict[Any, ResumableLoader | None] = {}
        self._closing = cleanup.enter_context(ExitStack())
        self._closing.callback(setattr, self, 'running', None)
        self.follow()

    def follow(self) -> None:
        """Call it after hooks that may have replaced a loader."""
        for loop, plain in self._places().values():
            if id(plain) not in self._seen:
                self._seen[id(plain)] = loader = resumable_loader_of(loop, plain)
                if loader is not None:
                    loader.listen(self._listener)
                    self._closing.callback(loader.close)

    @property
    def has_new_training_loader(self) -> bool:
        return id(self._runner.train_dataloader) not in self._seen

    def state(self, progress: Progress, differences: list[str]) -> dict[str, Any]:
        """What can't be stored is added to `differences`."""
        place, is_stepping = progress.place, progress.is_stepping
        running = self.running if place.reached == STEP or not progress.by_epoch else None
        loaders, states = self._loaders(), {}
        for phase, loader in loaders.items():
            try:
                states[phase] = loader.state(running if phase == 'train' else None, is_stepping)
            except Unstorable:
                differences.append(f"the indices that the {phase} sampler gives can't be stored")
        if self.has_new_training_loader:
            differences.append('a hook had replaced the training loader between two steps')
        elif 'train' not in loaders:
            differences.append("the training loader doesn't give its samples by index and in order")
        if running and progress.by_epoch and running.next_number - is_stepping > place.batches:
            differences.append('the loop had taken batches that it had not yet trained on')
        return dict(states=states, started=self._with_other_workers())

    def restore(self, state: dict[str, Any], ranks_grew_by: float) -> list[str]:
        """Return what differs."""
        loader = self._runner.train_dataloader
        for holder in (loader, getattr(loader, 'batch_sampler', None)):
            if isinstance(sampler := getattr(holder, 'sampler', None), InfiniteSampler):
                rewind(sampler)  # workers may have been started before the resume was known
        differences = [
            f'the persistent workers of the {phase} loader start anew'
            for phase in set(state['started']) - set(self._with_other_workers())
        ]
        for phase, resumable in self._loaders().items():
            if phase in state['states']:
                running, found = resumable.restore(state['states'][phase], ranks_grew_by)
                self.running = running or self.running
                differences += [one if phase == 'train' else f'in {phase}, {one}' for one in found]
        return differences

    def _places(self) -> dict[str, tuple[BaseLoop, Any]]:
        """Each loader with its loop. Asking for a loop that is still a config would build it."""
        found = {}
        for phase in ('train', 'val', 'test'):
            if isinstance(loop := vars(self._runner).get(f'_{phase}_loop'), BaseLoop):
                found.update(numbered(phase, [(loop, one) for one in loaders_of(loop)]))
        return found

    def _loaders(self) -> dict[str, ResumableLoader]:
        """One that two loops share is listed once."""
        found: dict[str, ResumableLoader] = {}
        for name, (_, plain) in self._places().items():
            loader = self._seen.get(id(plain))
            if loader is not None and loader not in found.values() and not name.startswith('test'):
                found[name] = loader
        return found

    def _with_other_workers(self) -> list[str]:
        """Loaders whose persistent workers aren't stored. Starting them draws a random number."""
        iterators = {name: persistent_iterator(one) for name, (_, one) in self._places().items()}
        return [
            name
            for name, one in iterators.items()
            if one is not None and (name.startswith('test') or not isinstance(one, Batches))
        ]
