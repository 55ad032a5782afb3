"""Set-ups of Lightning that the guarded step can't protect."""

from __future__ import annotations

import inspect
from typing import Any

from mmoom.integrations.pytorch.callback import refuse

# By name, since Lightning comes as two packages.
_GUARDED = {'SingleDeviceStrategy', 'DDPStrategy', 'ModelParallelStrategy'}
_REFUSED_SUBCLASSES = {'DeepSpeedStrategy', 'XLAStrategy', 'SingleDeviceXLAStrategy'}


def refuse_unguardable(trainer: Any, module: Any) -> None:
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if kinds & _REFUSED_SUBCLASSES or not kinds & _GUARDED:
        refuse(
            f'{type(trainer.strategy).__name__}. It works on one device, with DDP, and with FSDP2 '
            'in ModelParallelStrategy'
        )
    name = type(module).__name__
    if not module.automatic_optimization:
        refuse(f'{name}, which uses manual optimization')
    if 'dataloader_iter' in inspect.signature(module.training_step).parameters:
        refuse(f"{name}, whose training_step takes a dataloader_iter: it can't get a batch twice")
