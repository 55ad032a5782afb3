"""Running out of memory in a metric: give it the batch again, on the CPU."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Callable

from mmoom.batch.samples import Sample, as_event
from mmoom.events.journal import Journal
from mmoom.memory.allocation_errors import is_out_of_memory, with_second_try
from mmoom.memory.cuda import release_cached_memory
from mmoom.memory.garbage import collect_garbage
from mmoom.oom.evaluation import Evaluator
from mmoom.oom.evaluation_state import KeptState, metric_state
from mmoom.rollback.objects import copy_with


@dataclass
class MetricGuard:
    """For one batch, whose `samples` it names."""

    evaluator: Evaluator
    journal: Journal
    samples: Callable[[], list[Sample]]

    def process(self, metric: Any, process: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        journal = self.journal
        states = None
        with journal.optional("copy a metric's counts"):
            # A metric may change its batch in place.
            states = with_second_try(lambda: [metric_state(metric), KeptState([args, kwargs])])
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
        if states is None or not all(state.restore() for state in states):
            message = (
                f'{problem}. Its counts or its inputs are too large to put back, so a second try '
                'could count a sample twice, or get it changed. Lower the batch size, or let it '
                f'compute on the CPU: {cause}'
            )
            raise journal.stop('oom', message, **details)
        try:
            args, kwargs = copy_with(lambda tensor: tensor.cpu(), (args, kwargs))
            result = process(*args, **kwargs)
        except Exception as error:
            message = (
                f'{problem}. A second try on the CPU failed too: {type(error).__name__}: {error}'
            )
            raise journal.stop('oom', message, **details) from error
        level = logging.DEBUG if journal.actions['cpu'] else logging.WARNING
        message = f'{problem}, so it ran again on the CPU. No sample was lost or counted twice.'
        journal.record('oom', 'cpu', message, level, exact=False, **details)
        return result
