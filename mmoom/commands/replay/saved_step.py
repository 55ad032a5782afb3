"""A saved step in a Runner. Each run of it is rolled back, so it can be run again."""

from __future__ import annotations

import logging
import pdb
import traceback
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Sequence

from mmengine.runner import Runner

from mmoom.batch.base import Part
from mmoom.distributed.peers import Replicas
from mmoom.divergence.history import History, Spike
from mmoom.divergence.monitor import MEASURES, SpikeMonitor
from mmoom.events.journal import Journal
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.model_state import helpers_of
from mmoom.integrations.mmengine.train_step import TrainStep
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.nonfinite.checks import BufferCheck, NonFiniteMonitor
from mmoom.oom.place import describe_place
from mmoom.replay.model_copy import load_state
from mmoom.step.context import RunContext
from mmoom.step.lone_values import lone_values_allowed
from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Fault, Outcome, Recipe, Status, Until
from mmoom.step.transaction import Transaction


class SavedStep(Monitor):
    """`place` is where the last run raised an error, and `spikes` are those that it had."""

    def __init__(self, runner: Runner, header: dict[str, Any], contents: dict[str, Any]) -> None:
        model, wrapper = runner.model.train(), runner.optim_wrapper
        journal = Journal(logging.getLogger('mmoom'), None)
        scaler = getattr(wrapper, 'loss_scaler', None)
        self.context = context = RunContext(model, wrapper.optimizer, journal, Replicas(), scaler)
        load_state(context, contents)
        for key, value in contents['progress'].items():
            runner.message_hub.update_info(key, value)
        self.place: str | None = None
        self._debugs_errors = False
        self._history = History.from_state(header['normal'])
        self._buffers = BufferCheck(context)
        batch = MMBatch(contents['batch'], contents['metainfo'])
        work = TrainStep(model, model, model.train_step, wrapper, batch, helpers_of(model))
        self._step = Transaction(
            context, work, [self._non_finite, self._spike_monitor, lambda *_: self]
        )
        self.samples = self._step.samples()
        if header['fault']['kind'] == 'spike':
            self._history.mark_bright(self.samples)

    @property
    def spikes(self) -> list[Spike]:
        return self._last_spikes.spikes

    def run(
        self,
        samples: Sequence[int] | None = None,
        within: Callable[[], ContextManager[Any]] = nullcontext,
        debugs_errors: bool = False,
    ) -> Outcome:
        recipe = Recipe([Part(samples)], Until.BACKWARD).within(within)
        if samples is not None:
            recipe = recipe.within(lambda: lone_values_allowed(self.context.model))
        self.place, self._debugs_errors = None, debugs_errors
        return self._step.attempt(recipe)

    def _non_finite(self, step: Transaction, recipe: Recipe) -> Monitor:
        return NonFiniteMonitor(self.context, step.gradient_norm, self._buffers)

    def _spike_monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        self._last_spikes = SpikeMonitor(self._history, step, MEASURES)
        return self._last_spikes

    def on_error(self, error: Exception) -> Fault | None:
        line = traceback.extract_tb(error.__traceback__)[-1]
        part = describe_place(error, self.context.model, with_remedy=False)
        self.place = f'{f"in {part}, " * bool(part)}at {line.filename}:{line.lineno}'
        if self._debugs_errors:
            pdb.post_mortem(error.__traceback__)
        return Fault(Status.OUT_OF_MEMORY) if is_out_of_memory(error) else None
