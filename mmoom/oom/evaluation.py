"""Running out of memory in evaluation: split the batch, then use the CPU. No sample is lost."""

from __future__ import annotations

import logging
import traceback
from abc import ABC, abstractmethod
from typing import Any, Sequence

import torch
from torch import nn

from mmoom.batch.base import Batch, Part
from mmoom.batch.samples import as_event
from mmoom.events.journal import Journal
from mmoom.memory.allocation_errors import deserves_a_second_try, is_out_of_memory, with_second_try
from mmoom.memory.budget import budget_for
from mmoom.memory.cuda import release_cached_memory
from mmoom.memory.garbage import collect_garbage
from mmoom.oom.evaluation_state import KeptState, are_close, model_state, moved_to, numbers_in
from mmoom.oom.explain import explain_out_of_memory
from mmoom.oom.plan_cache import Load, PlanCache
from mmoom.oom.planner import candidates, level_of
from mmoom.rollback.snapshot import Snapshot
from mmoom.utils.models import device_of
from mmoom.utils.units import format_bytes


class Inference(ABC):
    """One batch, and how its framework predicts on it."""

    batch: Batch

    @abstractmethod
    def run(self, part: Part) -> Any: ...

    @abstractmethod
    def join(self, outputs: Sequence[Any], parts: Sequence[Part]) -> Any: ...


class Evaluator:
    """Ranks don't wait for each other here, since prediction holds no collectives."""

    def __init__(
        self, model: nn.Module, journal: Journal, limit: int | None = None, may_move: bool = True
    ) -> None:
        """`may_move`: the batch follows the model to the CPU, as a data preprocessor makes it."""
        self._model = model
        self._journal = journal
        self._device = device_of(model)
        self.budget = budget_for(
            self._device, limit, lambda: [*model.parameters(), *model.buffers()]
        )
        self._can_use_cpu = may_move and (self._device.type != 'cpu' or bool(limit))
        self._cache = PlanCache()
        self._error = ''
        self._has_used_cpu = self._has_just_run_out = False
        self._batches = self._first_room = 0
        self._carries_nothing = False

    def begin(self) -> None:
        """A new evaluation starts."""
        self._batches = self._first_room = 0

    def filled_up(self) -> str | None:
        """If most of the room has gone since the first batches, the present one is not to blame."""
        if not self._first_room or (room := self._room()) > self._first_room / 2:
            return None
        return (
            f'since memory has filled up: {format_bytes(self._first_room)} was free at the start '
            f'of this evaluation, and {format_bytes(max(room, 0))} is now. Look for results that '
            'pile up, which MemoryLeakHook names, or for another process'
        )

    def _room(self) -> int:
        return self.budget.capacity() - self.budget.in_use()

    def __call__(self, work: Inference) -> Any:
        self._batches += 1
        if self._batches == 2:  # the first also loads kernels
            with self._journal.optional('read memory use'):
                self._first_room = self._room()
        copy = with_second_try(lambda: Snapshot.of(work.batch.data, with_large=False))
        plans = candidates([], work.batch.size)
        known = first = 0
        if self._cache.entries:
            load = Load.of(work.batch.loads())
            known = level_of(self._cache.needed(load), plans)
            first = 0 if self._cache.is_due(load) else known
        for level in range(first, len(plans)):
            parts = plans[level].split(work.batch.size)
            if outputs := self._run_parts(work, parts, copy, level == len(plans) - 1):
                break

        if level or self._cache.entries:
            self._cache.record(Load.of(work.batch.loads()), plans[level])
        if level:
            self._journal.count_step('oom/split')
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

    def _run_parts(
        self, work: Inference, parts: Sequence[Part], copy: Snapshot, is_last_plan: bool
    ) -> list[Any]:
        """A model that changes as it predicts may pass something on from one part to the next."""

        def run(some: Sequence[Part]) -> list[Any]:
            if is_last_plan:
                return [self._run_alone(work, part, copy) for part in some]
            return self._try(work, some, copy)

        if len(parts) == 1 or self._carries_nothing or (state := self._state()) is None:
            return run(parts)
        before = with_second_try(state.fingerprint)
        outputs = run(parts)
        if not outputs or with_second_try(state.fingerprint) == before:
            return outputs
        seen = [numbers_in(outputs[-1:])]
        for _ in range(2):  # the second shows whether its predictions are random anyway
            self._put_back(state, copy)
            seen.append(numbers_in(outputs := run(parts[-1:])))
            if not outputs:
                return []
        if are_close(seen[1], seen[2]) and not are_close(seen[0], seen[1]):
            raise self._stop('carries state from call to call, so a split changes its predictions')
        self._carries_nothing = True
        self._put_back(state, copy)
        return run(parts)

    def _state(self) -> KeptState | None:
        with self._journal.optional("copy the model's state"):
            return with_second_try(lambda: model_state(self._model))
        return None

    def _put_back(self, state: KeptState | None, copy: Snapshot) -> None:
        with_second_try(copy.restore)
        if state is None or copy.is_lost or not with_second_try(state.restore):
            raise self._stop('has more state than can be put back for a second try')

    def _stop(self, reason: str) -> Exception:
        message = (
            f'{self._journal.phase} batch {self._journal.iteration} ran out of memory, and the '
            f'model {reason}. Lower the batch size, or the size of the inputs.'
        )
        return self._journal.stop('oom', message, error=self._error[-1000:])

    def _try(self, work: Inference, parts: Sequence[Part], copy: Snapshot) -> list[Any]:
        """Return each part's outputs, or an empty list if memory ran out."""
        if self._has_just_run_out:
            release_cached_memory()
        outputs, state = [], self._state()
        try:
            with self.budget.enforced():
                outputs = [work.run(part) for part in parts]
        except Exception as error:
            is_first_doubt = deserves_a_second_try(error) and not self._has_just_run_out
            if not (is_out_of_memory(error) or is_first_doubt) or copy.is_lost:
                raise
            self._error = traceback.format_exc()
        self._has_just_run_out = not outputs
        if not outputs:
            self._put_back(state, copy)
        work.batch.forget()
        return outputs

    def _run_alone(self, work: Inference, part: Part, copy: Snapshot) -> Any:
        outputs = self._try(work, [part], copy)
        if not outputs and not self._has_used_cpu:
            collect_garbage()
            outputs = self._try(work, [part], copy)
        if outputs:
            return outputs[0]

        samples, explanation, filled_up = [], '', None
        with self._journal.optional('explain the error'):
            filled_up = self.filled_up()
            everything = work.batch.samples()
            samples = [everything[index] for index in part.samples or range(len(everything))]
            samples = [] if filled_up else samples
            if not self._has_used_cpu and not filled_up:
                explanation = '\n' + explain_out_of_memory(self._error, self._model, None, {})
        names = ', '.join(sample.name_and_sizes for sample in samples) or 'A sample'
        details: dict[str, Any] = dict(samples=as_event(samples), error=self._error[-1000:])
        problem = f"{names} doesn't fit in memory even alone"
        if filled_up:
            problem = (
                f"{self._journal.phase} batch {self._journal.iteration} doesn't fit, {filled_up}"
            )
        if not self._can_use_cpu:
            cause = self._error.strip().splitlines()[-1]
            raise self._journal.stop('oom', f'{problem}: {cause}{explanation}', **details)

        where = 'the CPU' if self._device.type != 'cpu' else 'the CPU outside memory_limit'
        message = f'{problem}. It runs on {where}.{explanation}'
        level = logging.DEBUG if self._has_used_cpu else logging.WARNING
        self._journal.record('oom', 'cpu', message, level, exact=False, **details)
        self._has_used_cpu = True
        try:
            with moved_to(self._model, torch.device('cpu')):
                return work.run(part)
        except Exception as error:
            if is_out_of_memory(error):
                raise self._journal.stop('oom', f'{problem}: {error}', **details) from error
            raise
