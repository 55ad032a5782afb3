"""Save the first few skipped steps, and the one that stops a run."""

from __future__ import annotations

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Protocol

from mmoom.errors import TrainingStopped
from mmoom.replay.model_copy import attributes_of, state_of
from mmoom.replay.step_file import SUFFIX, TooLarge, write_step
from mmoom.step.context import Listener, RunContext
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Fault, Outcome, Recipe, Status
from mmoom.step.transaction import Transaction
from mmoom.step.work import Work
from mmoom.utils.units import format_bytes, parse_bytes

CONFIG_NAME = 'config.py'
_MOST_SKIPPED = 3
_DISK_SHARE = 0.1  # of the free space. The run's checkpoints need the rest.


@dataclass(frozen=True)
class ReplayOptions:
    replay_limit: str | int = '2GiB'

    def __post_init__(self) -> None:
        if type(self.replay_limit) not in (str, int) or self.limit < 0:
            raise ValueError(
                f"replay_limit must be a size such as '2GiB', or 0, not {self.replay_limit!r}."
            )

    @property
    def limit(self) -> int:
        given = self.replay_limit
        return parse_bytes(given) if isinstance(given, str) else given


class Surroundings(Protocol):
    """What the framework knows of a step, beside the model."""

    folder: Path

    def config(self) -> str: ...

    def describe(self, work: Work) -> dict[str, Any]: ...


class ReplayPolicy(Policy, Listener):
    """It changes no outcome. `normal` gives what the step was compared to, to find a spike."""

    def __init__(
        self,
        context: RunContext,
        options: ReplayOptions,
        surroundings: Surroundings,
        normal: Callable[[], dict[str, Any]],
    ) -> None:
        self._context, self._journal = context, context.journal
        self._limit, self._surroundings, self._normal = options.limit, surroundings, normal
        self._count = 0
        self._unsaved: Transaction | None = None
        self._written: list[Path] = []
        self._at_start: dict[str, Any] = {}
        context.listeners.append(self)
        with self._journal.optional("note the model's settings for `mmoom replay`"):
            self._at_start = attributes_of(context.model) if self._limit else {}

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        self._unsaved = step
        try:
            outcome = inner(recipe)
            if not outcome.done:
                self.before_giving_up(is_last=False)
            return outcome
        except TrainingStopped:
            self.before_giving_up(is_last=True)
            raise
        except Exception as error:
            if self._unsaved is not None:
                fault = Fault(Status.ERROR, text=f'{type(error).__name__}: {error}')
                self._save(step, fault, self._context.peers.rank, is_last=True)
            raise
        finally:
            self._unsaved = None

    def before_giving_up(self, is_last: bool) -> None:
        step, self._unsaved = self._unsaved, None
        if step is not None and step.failure is not None and step.failure.culprits:
            fault, blamed = step.failure.culprits[0], step.failure.blamed_rank
            self._save(step, fault, fault.rank if blamed is None else blamed, is_last)

    def _save(self, step: Transaction, fault: Fault, rank: int, is_last: bool) -> None:
        is_wanted = self._limit and (is_last or self._count < _MOST_SKIPPED)
        if not is_wanted or step.has_updated:
            return
        self._count += 1
        if rank == self._context.peers.rank:
            with self._journal.optional('save the step for `mmoom replay`'):
                self._write(step, fault, is_last)

    def _write(self, step: Transaction, fault: Fault, is_last: bool) -> None:
        context, journal, folder = self._context, self._journal, self._surroundings.folder
        path = folder / f'iter_{journal.iteration}_rank{context.peers.rank}{SUFFIX}'
        header = dict(
            iter=journal.iteration,
            rank=context.peers.rank,
            ranks=context.peers.size,
            device=context.device.type,
            fault=dict(kind=fault.status.name.lower(), where=fault.where, text=fault.text[:1000]),
            normal=self._normal(),
        )
        contents = dict(state_of(context), **self._surroundings.describe(step.work))
        contents.update(attributes_at_start=self._at_start)
        folder.mkdir(parents=True, exist_ok=True)
        while True:
            used = sum(file.stat().st_size for file in folder.glob(f'*{SUFFIX}'))
            room = min(self._limit - used, int(shutil.disk_usage(folder).free * _DISK_SHARE))
            try:
                write_step(path, header, contents, room)
                break
            except TooLarge:
                if not (is_last and self._written):
                    journal.say(
                        f'iteration {journal.iteration} is not saved for a replay: it needs '
                        f'more than the {format_bytes(max(room, 0))} that replay_limit and the '
                        'disk leave.'
                    )
                    return
                self._written.pop().unlink(missing_ok=True)  # a step that stops the run comes first
        self._written.append(path)
        named = 'CONFIG'
        if config := self._surroundings.config():
            (folder / CONFIG_NAME).write_text(config, encoding='utf-8')
            named = shlex.quote(str(folder / CONFIG_NAME))
        command = f'mmoom replay {shlex.quote(str(path))} --config {named}'
        journal.say(f'to run iteration {journal.iteration} again: {command}')
