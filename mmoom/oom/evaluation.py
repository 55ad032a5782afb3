"""Running out of memory in evaluation: split the batch, then use the CPU. No sample is lost."""

from __future__ import annotations

import logging
import traceback
from abc import ABC, abstractmethod
from typing import Any, Callable, Sequence

import torch
from torch import nn

from mmoom.errors import TrainingStopped
from mmoom.journal import Journal
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.budget import budget_for
from mmoom.memory.cuda import release_cached_memory
from mmoom.memory.garbage import collect_garbage
from mmoom.oom.explain import explain_out_of_memory
from mmoom.oom.plan_cache import Load, PlanCache
from mmoom.oom.planner import candidates, level_of
from mmoom.oom.rescues.run_on_cpu import moved_to
from mmoom.step.samples import as_event
from mmoom.step.snapshots import BatchCopy
from mmoom.step.work import Batch, Part
from mmoom.utils.forward_state import device_of


class Inference(ABC):
    """One batch, and how its framework predicts on it."""

    batch: Batch

    @abstractmethod
    def run(self, part: Part) -> Any: ...

    @abstractmethod
    def join(self, outputs: Sequence[Any], parts: Sequence[Part]) -> Any: ...

    def forget(self) -> None:  # noqa: B027
        """Drop whatever the passes so far have left."""


class Evaluator:
    """Ranks don't wait for each other here, since prediction holds no collectives."""

    def __init__(
        self, model: nn.Module, journal: Journal, limit: int | None = None, may_move: bool = True
    ) -> None:
        """`may_move`: the batch follows the model to the CPU, as a data preprocessor makes it."""
        self._model = model
        self._journal = journal
        self._device = device_of(model)
        self._budget = budget_for(
            self._device, limit, lambda: [*model.parameters(), *model.buffers()]
        )
        self._can_use_cpu = may_move and (self._device.type != 'cpu' or bool(limit))
        self._cache: PlanCache | None = None
        self._error = ''
        self._has_used_cpu = False

    def __call__(self, work: Inference) -> Any:
        batch = work.batch
        copy = BatchCopy(batch.data, with_large=False)
        plans = candidates([], batch.size)
        known = first = 0
        if self._cache is not None:
            load = Load.of(batch.loads())
            known = level_of(self._cache.needed(load), plans)
            first = 0 if self._cache.is_due(load) else known

        def run(parts: Sequence[Part]) -> list[Any] | None:
            outputs = self._within_memory(lambda: [work.run(part) for part in parts], copy)
            work.forget()
            if outputs is None:
                release_cached_memory()
            return outputs

        for level in range(first, len(plans)):
            parts = plans[level].split(batch.size)
            if level == len(plans) - 1:
                outputs = [self._alone(work, part, run) for part in parts]
                break
            if (found := run(parts)) is not None:
                outputs = found
                break

        if level or self._cache is not None:
            self._cache = self._cache or PlanCache()
            self._cache.record(Load.of(batch.loads()), plans[level])
        if level > known:
            padding = ', but padded on its own' if plans[level].early else ''
            self._journal.record(
                'oom',
                'split',
                f'{self._journal.phase} batch {self._journal.iteration} ran out of memory, and was '
                f'split into {len(parts)} parts. Every sample is still evaluated{padding}.',
                plan=plans[level].as_data(),
                exact=not plans[level].early,
                error=self._error[-1000:],
            )
        with self._journal.recording_stops():
            return work.join(outputs, parts) if len(parts) > 1 else outputs[0]

    def _within_memory(self, run: Callable[[], list[Any]], copy: BatchCopy) -> list[Any] | None:
        try:
            with self._budget.enforced():
                return run()
        except Exception as error:
            if not is_out_of_memory(error) or copy.is_lost:
                raise
            self._error = traceback.format_exc()
        copy.restore()
        return None

    def _alone(
        self, work: Inference, part: Part, run: Callable[[Sequence[Part]], list[Any] | None]
    ) -> Any:
        outputs = run([part])
        if outputs is None and not self._has_used_cpu:
            collect_garbage()
            outputs = run([part])
        if outputs is not None:
            return outputs[0]

        samples, explanation = [], ''
        with self._journal.optional('explain the error'):
            everything = work.batch.samples()
            samples = [everything[index] for index in part.samples or range(len(everything))]
            if not self._has_used_cpu:
                explanation = '\n' + explain_out_of_memory(self._error, self._model, None, {})
        names = ', '.join(sample.name_and_size for sample in samples) or 'A sample'
        details: dict[str, Any] = dict(samples=as_event(samples), error=self._error[-1000:])

        def stop(cause: str) -> TrainingStopped:
            message = f"{names} doesn't fit in memory even alone: {cause}{explanation}"
            return self._journal.stop('oom', message, **details)

        if not self._can_use_cpu:
            raise stop(self._error.strip().splitlines()[-1])

        where = 'the CPU' if self._device.type != 'cpu' else 'the CPU outside memory_limit'
        message = f"{names} doesn't fit in memory even alone, so it runs on {where}.{explanation}"
        level = logging.DEBUG if self._has_used_cpu else logging.WARNING
        self._journal.record('oom', 'cpu', message, level, exact=False, **details)
        self._has_used_cpu = True
        try:
            with moved_to(self._model, torch.device('cpu')):
                return work.run(part)
        except Exception as error:
            if is_out_of_memory(error):
                raise stop(f'on the CPU too, {error}') from error
            raise
