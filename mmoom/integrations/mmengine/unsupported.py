"""Set-ups that the guarded step can't protect."""

from __future__ import annotations

import re
from typing import Any

from mmengine.optim import OptimWrapper
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.flexible_runner import is_a_runner, is_flexible
from mmoom.integrations.mmengine.runner import wrappers_of

_SHARDING = re.compile('FullySharded|FSDP|DeepSpeed|Colossal|Apex', re.IGNORECASE)
_STRATEGIES = ('SingleDeviceStrategy', 'DDPStrategy')
_ADVICE = "Remove mmoom's hooks from this config. Only MemoryLeakHook can stay."


def refuse_other_runners(runner: Any) -> None:
    if not is_a_runner(runner):
        raise TrainingStopped(
            f"mmoom's hooks work with mmengine's Runner and FlexibleRunner, not "
            f'{type(runner).__name__}. Remove them from this config.'
        )
    if is_flexible(runner) and not _is_known(type(runner.strategy)):
        raise TrainingStopped(
            f"mmoom's hooks work with FlexibleRunner's {' and '.join(_STRATEGIES)}, not "
            f'{type(runner.strategy).__name__}. Remove them from this config.'
        )


def refuse_unguardable(runner: Runner) -> None:
    _refuse_sharding(runner)
    for wrapper in wrappers_of(runner):
        if not isinstance(wrapper, OptimWrapper):
            raise TrainingStopped(f'{type(wrapper).__name__} is not an OptimWrapper. {_ADVICE}')


def refuse_unresumable(runner: Runner) -> None:
    _refuse_sharding(runner)
    kind = type(runner.train_loop)
    if not issubclass(kind, EpochBasedTrainLoop) and kind.run is not IterBasedTrainLoop.run:
        raise TrainingStopped(
            f"ResumeHook can't tell where {kind.__name__} is, since that loop has its own `run`. "
            'Remove ResumeHook from this config. In place of GuardHook, list the other four hooks.'
        )


def _is_known(strategy: type) -> bool:
    """FSDPStrategy is a subclass of DDPStrategy."""
    names = [kind.__name__ for kind in strategy.__mro__]
    return any(name in _STRATEGIES for name in names) and not any(map(_SHARDING.search, names))


def _refuse_sharding(runner: Runner) -> None:
    for owner in (runner.model, *wrappers_of(runner)):
        if any(_SHARDING.search(kind.__name__) for kind in type(owner).__mro__):
            raise TrainingStopped(
                f"{type(owner).__name__} keeps gradients and weights that mmoom can't roll back. "
                f'{_ADVICE}'
            )
