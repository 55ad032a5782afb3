"""Running out of memory in a metric: give it the batch again, on the CPU."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from mmoom.journal import Journal
from mmoom.memory.allocation_errors import is_out_of_memory, with_second_try
from mmoom.memory.cuda import release_cached_memory
from mmoom.memory.garbage import collect_garbage
from mmoom.oom.evaluation import Evaluator
from mmoom.step.samples import Sample, as_event
from mmoom.step.snapshot import Snapshot
from mmoom.utils.objects import CONTAINERS, copy_with, is_a, reachable

# Copying more for each batch would be slow, as with a metric that holds all the annotations.
_MOST_OBJECTS = 1024


class _State:
    """A metric's counts before a batch. Its `results` only grow, so their length is enough."""

    def __init__(self, metric: Any) -> None:
        self._metric, self._results = metric, getattr(metric, 'results', None)
        self._length = len(self._results) if type(self._results) is list else None
        objects = self._objects(_MOST_OBJECTS)
        small = [one for one in objects if not is_a(one, CONTAINERS) or len(one) <= _MOST_OBJECTS]
        self._count, self.snapshot = len(small), Snapshot(small, with_large=False)

    def restore(self) -> bool:
        """Return whether all of it is known to be as it was. Arrays don't show a change."""
        self.snapshot.restore()
        if self._length is not None and self._results is not None:
            del self._results[self._length :]
        has_arrays = any(is_a(one, np.ndarray) for one in self.snapshot.large)
        return not has_arrays and len(self._objects(sys.maxsize)) == self._count

    def _objects(self, most: int) -> list[Any]:
        results = () if self._length is None else (id(self._results),)
        return reachable([vars(self._metric)], stop_at=results, most=most)


@dataclass
class MetricGuard:
    """For one batch, whose `samples` it names."""

    evaluator: Evaluator
    journal: Journal
    samples: Callable[[], list[Sample]]

    def process(self, metric: Any, process: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        journal = self.journal
        state = with_second_try(lambda: _State(metric))
        try:
            return process(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            cause = f'{type(error).__name__}: {error}'[:1000]
        collect_garbage()
        release_cached_memory()
        problem, suspects = self.evaluator.filled_up(), []
        if problem is None:
            with journal.optional("describe a batch's samples"):
                suspects = self.samples()
            problem = f'on {", ".join(one.name_and_sizes for one in suspects) or "this batch"}'
        problem = f'The metric {type(metric).__name__} ran out of memory {problem}'
        details: dict[str, Any] = dict(samples=as_event(suspects), error=cause)
        if state.snapshot.is_lost:
            message = (
                f"{problem}. It had begun to change its counts, so it can't be run again: {cause}"
            )
            raise journal.stop('oom', message, **details)
        is_whole = state.restore()
        try:
            args, kwargs = copy_with(lambda tensor: tensor.cpu(), (args, kwargs))
            result = process(*args, **kwargs)
        except Exception as error:
            message = (
                f'{problem}. A second try on the CPU failed too: {type(error).__name__}: {error}'
            )
            raise journal.stop('oom', message, **details) from error
        level = logging.DEBUG if journal.actions['cpu'] and is_whole else logging.WARNING
        counts = 'No sample was lost or counted twice.'
        if not is_whole:
            counts = 'Its state is too large to put back, so a part of this batch may count twice.'
        message = f'{problem}, so it ran again on the CPU. {counts}'
        journal.record('oom', 'cpu', message, level, exact=False, **details)
        return result
