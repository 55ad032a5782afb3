"""A wrong target can ruin the model, though its own loss falls. Only the next batches show that."""

from __future__ import annotations

import math

from mmoom.divergence.history import exceeds
from mmoom.divergence.kept_states import KeptState
from mmoom.divergence.slow_rise import RUINED
from mmoom.divergence.trials import HARM, Trials

# One batch may have an odd input that the early weights ignored.
_BATCHES_BEFORE_A_REWIND = 2


class Probation:
    """Follows a spike that trained. `state` is from just before it, if the host had room."""

    def __init__(self, since: int, state: KeptState | None) -> None:
        self.since, self.state = since, state
        self.is_over = False
        self.loss = math.nan
        self._batches = 0

    def state_to_go_back_to(self, trials: Trials, older: KeptState | None) -> KeptState | None:
        """Call it before each batch until it `is_over`. All ranks call it together."""
        self.loss, blank = trials.loss(), trials.blank_loss(self.state or older)
        self.is_over = not exceeds(self.loss, blank, RUINED)
        if self.is_over:
            return None
        self._batches += 1
        self.is_over = self._batches == _BATCHES_BEFORE_A_REWIND
        for state in filter(None, (self.state, older if self.is_over else None)):
            earlier = trials.loss_with(state)
            if math.isfinite(earlier) and not exceeds(earlier, blank, HARM):
                return state
        return None
