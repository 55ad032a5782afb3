"""An optimizer that accelerate has prepared. It has its own windows, and steps its own scaler."""

from __future__ import annotations

import inspect
import re
from typing import Any

from mmoom.errors import TrainingStopped

# With these, the update is made in backward or by an engine, and the optimizer's step does nothing.
_UPDATES_ELSEWHERE = re.compile('DeepSpeed|Megatron|Lomo|LayerWiseDummy')


def is_prepared(optimizer: Any) -> bool:
    return hasattr(optimizer, 'gradient_state') and hasattr(optimizer, 'optimizer')


def unprepared(optimizer: Any) -> Any:
    """torch's own optimizer, whose `zero_grad` also works in the middle of a window."""
    if _UPDATES_ELSEWHERE.search(name := type(optimizer).__name__):
        raise TrainingStopped(f"mmoom can't guard {name}, whose step doesn't make the update.")
    return unprepared(optimizer.optimizer) if is_prepared(optimizer) else optimizer


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get('closure')
    return closure is not None and closure.default is closure.empty


def scaler_for(optimizer: Any, given: Any) -> Any:
    own = optimizer.scaler if is_prepared(optimizer) else None
    if own is not None and given is not None and given is not own:
        raise ValueError("The optimizer has accelerate's GradScaler. Leave out scaler.")
    return given if own is None else own


class Windows:
    """Guard counts its own, unless it is called inside `accelerator.accumulate`.

    Entering that context sets `sync_gradients`, and leaves no other trace. So until the first step
    a true flag is replaced by 1, which any assignment gives away.
    """

    def __init__(self, optimizer: Any, accumulate: int) -> None:
        self._accumulate = accumulate
        self._state = optimizer.gradient_state if is_prepared(optimizer) else None
        self._follows = self._has_stepped = False
        if self._state is not None and self._state.sync_gradients:
            self._state.sync_gradients = 1

    def place_of(self, index: int) -> tuple[int, bool]:
        """The length of this batch's window, and whether the batch closes it."""
        if (state := self._state) is not None:
            was_set = not self._has_stepped and state.sync_gradients is True
            closes = state.sync_gradients = bool(state.sync_gradients)
            self._follows |= not closes or (was_set and state.num_steps > 1)
            self._has_stepped = True
        if state is None or not self._follows:
            return self._accumulate, (index + 1) % self._accumulate == 0
        if state.num_steps != 1 and self._accumulate not in (1, state.num_steps):
            raise TrainingStopped(
                f'Guard has accumulate={self._accumulate}, but accelerator.accumulate makes an '
                f'update every {state.num_steps} batches. Leave out accumulate.'
            )
        return max(state.num_steps, self._accumulate), closes
