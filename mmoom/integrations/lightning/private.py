"""The names of Lightning that its documentation doesn't promise."""

from __future__ import annotations

import sys
from typing import Any, Callable, NamedTuple

from mmoom.integrations.pytorch.callback import require

_TESTED = '2.6'
_LOOP = 'fit_loop.epoch_loop.automatic_optimization'
_NAMES = (
    f'{_LOOP}.run',
    f'{_LOOP}._make_closure',
    f'{_LOOP}._make_backward_fn',
    f'{_LOOP}._make_zero_grad_fn',
    f'{_LOOP}._training_step',
    f'{_LOOP}.output_result_cls',
    'fit_loop._results.log',
    'fit_loop._should_accumulate',
    'fit_loop.epoch_loop._batches_that_stepped',
    'fit_loop.epoch_loop.total_batch_idx',
    'lightning_module._current_fx_name',
)
MAKE_CLOSURE = '_make_closure'
# What a torchmetrics metric logs for the step: the result of its last call.
STEP_VALUE = '_forward_cache'


class Passes(NamedTuple):
    """The parts of Lightning's closure. `zero_grad` is only in a window's first batch.

    forward: takes the arguments of `training_step`, by name.
    """

    forward: Callable[[Any], Any]
    zero_grad: Callable[[], None] | None
    backward: Callable[[Any], None] | None


def require_known_version(trainer: Any) -> None:
    stock = next(one for one in reversed(type(trainer).__mro__) if one.__name__ == 'Trainer')
    version = sys.modules[stock.__module__.partition('.')[0]].__version__
    require(trainer, _NAMES, f'Lightning {version}', _TESTED)


def loop_of(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.automatic_optimization


def passes_of(trainer: Any, optimizer: Any, batch_idx: int) -> Passes:
    loop = loop_of(trainer)
    zero_grad = loop._make_zero_grad_fn(batch_idx, optimizer)
    return Passes(loop._training_step, zero_grad, loop._make_backward_fn(optimizer))


def result_of(trainer: Any, loss: Any, extra: dict[str, Any]) -> Any:
    return loop_of(trainer).output_result_cls(loss, extra=extra)


def closes_window(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def logged_values(trainer: Any) -> Any:
    """`self.log` ends in the `log` method of this collection."""
    return trainer.fit_loop._results


def forget_step_values(trainer: Any) -> None:
    """Or the loggers would get the last batch's again."""
    for entry in logged_values(trainer).values():
        if entry.meta.fx == 'training_step':
            setattr(entry, STEP_VALUE, None)


def logging_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def batches_done(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop.total_batch_idx + 1


def running_hook(module: Any) -> str | None:
    return module._current_fx_name


def set_running_hook(module: Any, name: str | None) -> None:
    """An exception leaves the name of its hook behind, and `self.log` goes by that name."""
    module._current_fx_name = name
