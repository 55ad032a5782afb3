"""Read an attempt's loss, gradient norm and BatchNorm statistics, and judge them."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Callable, ContextManager, Sequence

import torch
from torch import Tensor

from mmoom.divergence.history import History, Reading, Spike
from mmoom.divergence.statistics import GROWTH, Variances, growth
from mmoom.divergence.suspects import mark_bright
from mmoom.memory.allocation_errors import with_second_try
from mmoom.step.monitor import Check, Monitor
from mmoom.step.recipe import Fault, Loss, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.tensors import summed

MEASURES = ('loss', 'gradient', 'variance')


@dataclass
class SpikeMonitor(Monitor):
    """Its scalars join the check after backward, so it adds no host sync.

    refuses: the measures in which a spike is a fault. Spikes in the others are only noted.
    needs_a_flaw: a spike is a fault only if an image is out of range.
    also: another check that shares the host sync.
    """

    history: History
    step: Transaction
    variances: Variances
    refuses: Sequence[str]
    update_context: Callable[[], ContextManager[None]] = nullcontext
    needs_a_flaw: bool = False
    also: Callable[[], Check | None] = lambda: None
    reading: Reading | None = None
    spikes: list[Spike] = field(default_factory=list)
    _losses: Sequence[Loss] = ()
    _now: dict[str, Tensor] = field(default_factory=dict)
    _before: Tensor | None = None

    def around_passes(self) -> ContextManager[None]:
        return self

    def __enter__(self) -> None:
        self._now = self.variances.read() if 'variance' in self.refuses else {}
        self._before = with_second_try(self._joined) if self._now else None

    def __exit__(self, *exception: object) -> None:
        self._losses, self._now, self._before = (), {}, None

    def after_forward(self, losses: Sequence[Loss]) -> None:
        self._losses = losses

    def after_backward(self) -> Check | None:
        if not self._losses:
            return None
        gradients = self.step.gradient_norm
        self.history.note_scaling(gradients.is_scaled)
        terms = [
            (name, value, loss.weight)
            for loss in self._losses
            for name, value in {'loss': loss.total, **loss.summands}.items()
        ]
        other = self.also() or Check([], lambda _: None)
        leap = [] if self._before is None else [growth(self._joined(), self._before).max()]

        def judge(values: list[float]) -> Fault | None:
            sums: dict[str, float] = {}
            other.judge(values[: len(other.scalars)])
            values = values[len(other.scalars) :]
            for (name, _, weight), value in zip(terms, values):
                sums[str(name)] = sums.get(str(name), 0.0) + weight * value
            gradient = gradients.norm / gradients.scale if gradients.scale else math.inf
            self.reading = Reading(sums.pop('loss'), gradient, sums)
            self.spikes = self.history.spikes_in(self.reading, self._is_bright)
            if self._before is not None and GROWTH < values[-1] < math.inf:
                self.spikes += self.variances.spike_among(
                    self._now, self._before, self._is_bright()
                )
            refused = [spike for spike in self.spikes if spike.measure in self.refuses]
            if not refused or (self.needs_a_flaw and not self._is_bright()):
                return None
            return Fault(Status.SPIKE, refused[0].measure, [refused[0].name])

        scalars = [summed(values, self.step.context.device) for _, values, _ in terms]
        return Check([*other.scalars, *scalars, *leap], judge, after=gradients.check())

    def around_update(self) -> ContextManager[None]:
        return self.update_context()

    def _is_bright(self) -> bool:
        return mark_bright(self.step.samples(), self.history.largest_input)

    def _joined(self) -> Tensor:
        return torch.cat(list(self._now.values()))
