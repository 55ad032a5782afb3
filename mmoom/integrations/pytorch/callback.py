"""What the callbacks of Transformers and Lightning have in common."""

from __future__ import annotations

import operator
import os
from dataclasses import replace
from typing import Any, Iterable, NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.errors import TrainingStopped
from mmoom.integrations.pytorch.prepared import needs_closure, unprepared
from mmoom.integrations.pytorch.session import Session
from mmoom.integrations.pytorch.settings import Settings
from mmoom.nonfinite.policy import SkipOptions


class Guarding:
    """The trainer has the model, the optimizer, the scaler, the accumulation and the clipping.

    Args:
        log_dir: Events go to its folder `mmoom`. By default it is the trainer's own folder.
        max_consecutive, max_share, memory_limit, exact_only, stop_on_leak, divergence, ema:
            As in `mmoom.Guard`.
    """

    def __init__(
        self,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        max_consecutive: int = SkipOptions.max_consecutive,
        max_share: float | None = SkipOptions.max_share,
        memory_limit: str | int | None = None,
        exact_only: bool = False,
        stop_on_leak: bool = False,
        divergence: bool = False,
        ema: nn.Module | None = None,
    ) -> None:
        self._settings = Settings(
            log_dir,
            max_consecutive,
            max_share,
            memory_limit,
            exact_only,
            stop_on_leak,
            divergence,
            ema,
        )

    def _session_for(
        self, trainer: Any, model: nn.Module, optimizer: Any, scaler: Any, folder: str
    ) -> Session:
        """`model` may be in DistributedDataParallel, and that in torch.compile's wrapper."""
        settings, optimizer = self._settings, unprepared(optimizer)
        model = next(
            (one for one in model.children() if isinstance(one, DistributedDataParallel)), model
        )
        if needs_closure(optimizer):
            refuse(f'{type(optimizer).__name__}, whose step needs a closure')
        if settings.log_dir is None and '://' not in folder:  # events are written only to disks
            settings = replace(settings, log_dir=folder)
        roots = dict(model=model, optimizer=optimizer, trainer=trainer)
        return Session(settings, model, optimizer, scaler, lambda: roots)


def refuse(what: str) -> NoReturn:
    raise TrainingStopped(f"mmoom can't guard {what}. Remove its GuardCallback.", 'unsupported')


def require(trainer: Any, paths: Iterable[str], library: str, tested: str) -> None:
    """`library` is its name and version."""
    for path in paths:
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            refuse(f'{library}, whose Trainer has no `{path}`. It is tested with version {tested}')
