"""The attributes that a subclass of the Trainer adds. Its step may count or gather values there."""

from __future__ import annotations

from typing import Any, Iterator

from mmoom.integrations.transformers import private
from mmoom.rollback.objects import CONTAINERS, is_a, reachable
from mmoom.rollback.snapshot import Snapshot
from mmoom.rollback.variables import Variable


class OwnAttributes:
    """Their values at one moment. Tensors' contents are left to the rollback, as `variables`."""

    def __init__(self, trainer: Any) -> None:
        self._attributes = vars(trainer)
        self._before = {name: self._attributes[name] for name in self._names()}
        containers = (one for one in reachable(self._before.values()) if is_a(one, CONTAINERS))
        self._contents = Snapshot(containers, with_large=False)

    def restore(self) -> None:
        for name in self._names() - self._before.keys():
            del self._attributes[name]
        self._attributes.update(self._before)
        self._contents.restore()

    def variables(self) -> Iterator[Variable]:
        return (Variable(f'trainer.{name}', self._attributes, name) for name in self._before)

    def raised_by_one(self) -> set[str]:
        whole = ((name, value) for name, value in self._before.items() if type(value) is int)
        now = self._attributes.get
        return {name for name, value in whole if type(now(name)) is int and now(name) == value + 1}

    def _names(self) -> set[str]:
        return self._attributes.keys() - private.stock_names()


class StepCounters:
    """Those that every step raises by one.

    A trainer that keeps its own batches, as for reinforcement learning, picks the next by such a
    counter. With that rolled back, it would pick the batch that was skipped again and again.
    """

    def __init__(self, trainer: Any) -> None:
        self._attributes = vars(trainer)
        self._names: set[str] | None = None
        self._skips_in_a_row = 0

    def note_trained(self, before: OwnAttributes) -> None:
        raised, self._skips_in_a_row = before.raised_by_one(), 0
        self._names = raised if self._names is None else self._names & raised

    def note_skipped(self) -> None:
        """One skip leaves no trace. From the second in a row, the counters keep up."""
        self._skips_in_a_row += 1
        behind = {1: 0, 2: 2}.get(self._skips_in_a_row, 1)
        for name in self._names or ():
            if type(self._attributes.get(name)) is int:
                self._attributes[name] += behind
