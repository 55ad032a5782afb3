"""The names of Transformers and accelerate that their documentation doesn't promise."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

import transformers
from transformers import Trainer

from mmoom.integrations.pytorch.callback import refuse, require

_LIBRARY, _TESTED = f'Transformers {transformers.__version__}', '5.27'
_NAMES = (
    '_get_num_items_in_batch',
    '_total_loss_scalar',
    'accelerator.unscale_gradients',
    'optimizer._is_overflow',
    'state.stateful_callbacks',
)


def trainer_of(callback: Any) -> Any:
    """Callbacks aren't given their Trainer, but it is their caller."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get('self') if 'self' in frame.f_code.co_varnames[:1] else None
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
    refuse("a loop that isn't that of a transformers.Trainer")


def require_known_version(trainer: Any) -> None:
    require(trainer, _NAMES, _LIBRARY, _TESTED)
    if 'current_gradient_accumulation_steps' not in stock_names():
        refuse(f"{_LIBRARY}, whose Trainer doesn't tell its accumulation steps. Use {_TESTED}")


def window_length(trainer: Any) -> int:
    return trainer.current_gradient_accumulation_steps


def share_of_window(trainer: Any, inputs: Any, items_in_window: Any) -> float:
    """The weight of a batch's loss in its window's. All ranks ask together."""
    by_items = getattr(trainer, 'loss_is_scaled_for_ga', None) is not False
    if by_items and items_in_window is not None:
        items = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        if items is not None and (total := _number(items_in_window)):
            return _number(items) / total
    return 1 / window_length(trainer)


def set_sum_of_logged_losses(trainer: Any, total: float) -> None:
    """The final `train_loss` comes from it."""
    trainer._total_loss_scalar = total


def let_schedule_go_on(optimizer: Any) -> None:
    """The Trainer holds the schedule while this flag from an earlier update stands."""
    optimizer._is_overflow = False


@functools.lru_cache(maxsize=None)
def stock_names() -> frozenset[str]:
    """The attributes that the stock Trainer sets. Any other is a subclass's own."""
    methods = (inspect.unwrap(one) for one in vars(Trainer).values() if inspect.isfunction(one))
    instructions = (one for method in methods for one in dis.get_instructions(method))
    return frozenset(one.argval for one in instructions if one.opname == 'STORE_ATTR')


def _number(count: Any) -> float:
    """Under DataParallel, a count is repeated for each device."""
    return float(count.flatten()[0] if hasattr(count, 'flatten') else count)
