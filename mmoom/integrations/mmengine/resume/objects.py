"""Store what a run has changed in its model, its datasets and its hooks."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Mapping

import torch
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import Runner

from mmoom.integrations.mmengine.runner import datasets_of, numbered
from mmoom.resume.changes import Changes
from mmoom.resume.plain_data import MIB, fingerprint
from mmoom.resume.private import persistent_iterator
from mmoom.utils.text import listed

# The most bytes of changed attributes. A mosaic's cache is in this process if there is no worker.
_LIMITS = dict(model=32 * MIB, data=512 * MIB, hooks=MIB)


class RunnerObjects:
    """`switches` has the last epoch at whose start hooks replaced each set of objects."""

    def __init__(self, runner: Runner, modules: Mapping[str, torch.nn.Module]) -> None:
        self._runner, self._datasets = runner, _datasets_of(runner)
        self._outside = [runner, runner.model, *modules.values(), *self._datasets.values()]
        self._changes = dict(
            model=Changes(modules, self._outside),
            data=Changes(self._datasets, self._outside),
            hooks=Changes(_by_name(list(filter(_has_own_state, runner.hooks))), self._outside),
        )
        self.switches: dict[int, int] = {}
        self._outdated_workers: Any = None

    @contextmanager
    def watching_epoch_start(self) -> Iterator[None]:
        """A new pipeline can't be stored, but the hook that made it can be called again."""
        before, workers = self._structure(), self._workers()
        data = None if workers is None else self._changes['data'].prints()
        yield
        self._datasets.update(_datasets_of(self._runner))
        self._outside += [one for one in self._datasets.values() if not _is_in(one, self._outside)]
        after = self._structure()
        if new := sorted(
            path for path in {*before, *after} if before.get(path) is not after.get(path)
        ):
            self.switches[hash(tuple(new))] = self._runner.epoch
            for root in ('model', 'data'):
                self._changes[root].take_in_new_holders()
        if workers is not None and data != self._changes['data'].prints():
            self._outdated_workers = id(workers) if workers is self._workers() else None

    def state(self, leak: str, differences: list[str]) -> dict[str, Any]:
        """What can't be stored is added to `differences`."""
        if self._outdated_workers == id(self._workers()):
            differences.append(
                'the persistent workers had not seen what a hook changed in the dataset'
            )
        stored = {root: one.store(_LIMITS[root], leak=leak) for root, one in self._changes.items()}
        return dict(stored, structure=self._print_of_structure())

    def restore(self, state: Mapping[str, Any], device: torch.device) -> list[str]:
        """Return what differs."""
        differences, roots = [], list(self._changes)
        if state['structure'] != self._print_of_structure():
            # A hook's flag may then stand for work that it has yet to do in this process.
            roots.remove('hooks')
            differences.append('the model or a pipeline had other parts')
        names = [one for root in roots for one in self._changes[root].restore(state[root], device)]
        if names:
            differences.append(f'{listed(list(dict.fromkeys(names)), 8)} could not be restored')
        return differences

    def _structure(self) -> dict[str, Any]:
        holders = {**self._changes['model'].holders(), **self._changes['data'].holders()}
        return dict(holders, loader=self._runner.train_dataloader)

    def _print_of_structure(self) -> int:
        parts = (f'{path} {type(one).__name__}' for path, one in self._structure().items())
        return sum(map(fingerprint, parts))

    def _workers(self) -> Any:
        return persistent_iterator(self._runner.train_dataloader)


def _datasets_of(runner: Runner) -> dict[str, Any]:
    train, val = datasets_of(runner.train_loop), datasets_of(runner.val_loop) or [None]
    return {**numbered('dataset', train), **numbered('val_dataset', val)}


def _is_in(item: Any, items: list[Any]) -> bool:
    return any(item is one for one in items)


def _has_own_state(hook: Hook) -> bool:
    """The checkpoint has what the others need."""
    package = type(hook).__module__.partition('.')[0]
    return package not in ('mmengine', 'mmoom') or isinstance(hook, EarlyStoppingHook)


def _by_name(hooks: list[Any]) -> dict[str, Any]:
    kinds = [type(hook).__name__ for hook in hooks]
    return {f'{kind}{kinds[:n].count(kind) or ""}': hooks[n] for n, kind in enumerate(kinds)}
