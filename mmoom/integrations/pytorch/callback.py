"""What the callbacks of Transformers and Lightning have in common."""

from __future__ import annotations

import operator
import os
from dataclasses import replace
from datetime import datetime
from typing import Any, Iterable, NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed.group import current_peers
from mmoom.errors import TrainingStopped
from mmoom.integrations.pytorch.prepared import needs_closure, unprepared
from mmoom.integrations.pytorch.session import Session
from mmoom.integrations.pytorch.settings import Settings
from mmoom.nonfinite.policy import SkipOptions


class Guarding:
    """The trainer has the model, the optimizer, the scaler, the accumulation and the clipping.

    Args:
        log_dir: Events go to its folder `mmoom`. By default each run gets a new one, inside the
            trainer's own folder.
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

    def _settings_in(self, folder: str) -> Settings:
        """All ranks ask together, at the start of a run."""
        name = datetime.now().strftime('mmoom_%Y%m%d_%H%M%S_%f')[:-3]
        path = current_peers().gather(os.path.join(folder, name))[0]
        if self._settings.log_dir is not None or '://' in path:  # events go only to disks
            return self._settings
        return replace(self._settings, log_dir=path)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has no part in the present run."""
        return {name: value for name, value in vars(self).items() if name != '_run'}


def session_for(
    settings: Settings, trainer: Any, model: nn.Module, optimizer: Any, scaler: Any
) -> Session:
    """`model` may be in DistributedDataParallel, and that in torch.compile's wrapper."""
    optimizer = unprepared(optimizer)
    if needs_closure(optimizer):
        refuse(f'{type(optimizer).__name__}, whose step needs a closure')
    model = next(
        (one for one in model.children() if isinstance(one, DistributedDataParallel)), model
    )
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
