"""See from a failure that running blocks in chunks can't help. Trying it takes several steps."""

from __future__ import annotations

from typing import Sequence

from torch import nn

from mmoom.oom.plan import Plan
from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Loss
from mmoom.utils.autograd import frames_of


class BeyondChunks(Monitor):
    """For an attempt that offloads all it saves. Chunks then free memory only inside their blocks.

    `is_shown` if it failed in forward, outside every block that one of the `plans` runs in chunks.
    """

    def __init__(self, model: nn.Module, plans: Sequence[Plan]) -> None:
        self.is_shown = self._reached_backward = False
        self._model, self._plans = model, plans

    def after_forward(self, losses: Sequence[Loss]) -> None:
        self._reached_backward = True

    def on_error(self, error: Exception) -> None:
        # A module's other methods, such as a head's `loss`, run outside its block.
        running = {
            id(frame.f_locals.get('self'))
            for frame in frames_of(error)
            if frame.f_code.co_name == 'forward'
            or frame.f_globals.get('__name__') == nn.Module.__module__
        }
        names = {name for plan in self._plans for name, n in plan.recompute.items() if n > 1}
        is_inside = any(id(self._model.get_submodule(name)) in running for name in names)
        self.is_shown = not (is_inside or self._reached_backward)
