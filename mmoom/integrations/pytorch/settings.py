"""The arguments that Guard and the trainers' callbacks share."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from torch import nn

from mmoom.divergence.policy import DivergenceOptions
from mmoom.guarded_run import Options
from mmoom.leaks.watch import LeakOptions
from mmoom.nonfinite.policy import SkipOptions
from mmoom.oom.policy import OOMOptions


@dataclass(frozen=True)
class Settings:
    log_dir: str | os.PathLike[str] | None
    max_consecutive: int
    max_share: float | None
    memory_limit: str | int | None
    exact_only: bool
    stop_on_leak: bool
    divergence: bool
    ema: nn.Module | None

    def __post_init__(self) -> None:
        if not isinstance(self.divergence, bool):
            raise ValueError(f'divergence must be True or False, not {self.divergence!r}.')
        if not (self.ema is None or isinstance(self.ema, nn.Module)):
            raise TypeError(f'ema must be a torch.nn.Module, not a {type(self.ema).__name__}.')
        if not (self.log_dir is None or isinstance(self.log_dir, (str, os.PathLike))):
            raise TypeError(f'log_dir must be a path, not {self.log_dir!r}.')
        self.options()  # each checks its own values

    def options(self) -> Options:
        options: list[Any] = [
            OOMOptions(self.memory_limit, self.exact_only),
            LeakOptions(self.stop_on_leak),
            SkipOptions(self.max_consecutive, self.max_share),
            *[DivergenceOptions()] * self.divergence,
        ]
        return {type(one): one for one in options}
