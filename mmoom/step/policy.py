"""A policy decides what to do about one kind of fault. Its monitors watch each attempt for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable

from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Outcome, Recipe
from mmoom.step.transaction import Transaction

Attempter = Callable[[Recipe], Outcome]


class Policy(ABC):
    """It sees only outcomes that all ranks share, so all ranks make the same decisions."""

    key: str | None = None  # its entry in the stored state, if it has state

    @abstractmethod
    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        """Call `inner` as often as needed. If the result isn't `done`, the batch is skipped."""

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor | None:
        """Called for every attempt, whichever policy asked for it."""
        return None

    def counters(self) -> dict[str, int]:
        return {}

    def summarise(self) -> None:  # noqa: B027
        """Called at the end of training."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any], version: int) -> None:  # noqa: B027
        """`version` is that of the format in which the state was stored."""
