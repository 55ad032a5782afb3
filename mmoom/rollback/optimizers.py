"""Several optimizers that step within one training step, as a GAN's do."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import Tensor
from torch.optim import Optimizer


class Updater(NamedTuple):
    """An optimizer, and its GradScaler if it has one."""

    optimizer: Optimizer
    scaler: Any = None

    def parameters(self) -> list[Tensor]:
        return [one for group in self.optimizer.param_groups for one in group['params']]


class SeveralOptimizers:
    """It reads like one optimizer that has the groups and the state of them all."""

    def __init__(self, updaters: Sequence[Updater]) -> None:
        self.follow(updaters)

    def follow(self, updaters: Sequence[Updater]) -> None:
        """Between two steps, a hook may add an optimizer or replace one."""
        self.members = list(dict.fromkeys(one.optimizer for one in updaters))
        self.scalers = list(dict.fromkeys(filter(None, (one.scaler for one in updaters))))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for one in self.members for group in one.param_groups]

    @property
    def state(self) -> dict[Any, Any]:
        """Only for reading. Two optimizers may have state for one parameter."""
        numbered = enumerate(self.members)
        return {(n, id(key)): value for n, one in numbered for key, value in one.state.items()}

    def zero_grad(self) -> None:
        for one in self.members:
            one.zero_grad()
