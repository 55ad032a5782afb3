"""Read an attempt's loss, gradient norm and BatchNorm statistics, and judge them."""

from __future__ import annotations

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Callable, ContextManager, Iterator, Sequence

from mmoom.divergence.history import History, Reading, Spike
from mmoom.divergence.statistics import GROWTH, Variances
from mmoom.step.monitor import Check, Monitor, summing
from mmoom.step.recipe import Fault, Loss, Status
from mmoom.step.transaction import Transaction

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
    refuses: Sequence[str]
    update_context: Callable[[], ContextManager[None]] = nullcontext
    needs_a_flaw: bool = False
    also: Callable[[], Check | None] = lambda: None
    reading: Reading | None = None
    spikes: list[Spike] = field(default_factory=list)
    _losses: Sequence[Loss] = ()
    _variances: Variances | None = None

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        self._variances = Variances(self.step.context) if 'variance' in self.refuses else None
        if self.step.context.has_several_optimizers:  # it must see the weights before any update
            check = self.also()
            self.also = lambda: check
        try:
            yield
        finally:
            self._losses, self._variances = (), None

    def after_forward(self, losses: Sequence[Loss]) -> None:
        self._losses = losses

    def after_backward(self) -> Check | None:
        if not self._losses:
            return None
        gradients = self.step.gradient_norm
        self.history.note_scaling(gradients.is_scaled)
        sums: dict[str, float] = {}
        terms = [({'loss': loss.total, **loss.summands}, loss.weight) for loss in self._losses]
        first = [gradients.check(), self.also(), summing(terms, self.step.context.device, sums)]
        growth = self._variances.largest_growth() if self._variances else []

        def judge(values: list[float]) -> Fault | None:
            gradient = gradients.norm / gradients.scale if gradients.scale else math.inf
            self.reading = Reading(sums.pop('loss'), gradient, sums)
            self.spikes = self.history.spikes_in(self.reading, self._is_bright)
            # A GAN's losses leap whenever one side finds a weakness of the other.
            if self.spikes and self.step.context.has_several_optimizers and not self._is_bright():
                self.spikes = []
            if self._variances and any(GROWTH < value < math.inf for value in values):
                self.spikes += self._variances.spikes(in_new_layers=self._is_bright())
            refused = [spike for spike in self.spikes if spike.measure in self.refuses]
            if not refused or (self.needs_a_flaw and not self._is_bright()):
                return None
            return Fault(Status.SPIKE, refused[0].measure, [refused[0].name])

        return Check(growth, judge, after=list(filter(None, first)))

    def around_update(self) -> ContextManager[None]:
        return self.update_context()

    def _is_bright(self) -> bool:
        return self.history.mark_bright(self.step.samples())
