"""Hold back what a step logs, until it is known that the step counts."""

from __future__ import annotations

from collections import Counter
from typing import Any, ContextManager, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.batch.base import Part
from mmoom.batch.joining import mean_of
from mmoom.integrations.lightning import private
from mmoom.utils.patching import patched
from mmoom.utils.torch_patches import never_compile


class _Call(NamedTuple):
    """`value` is a tensor or a torchmetrics metric. A metric has a `step_value` too."""

    part: Part
    value: Any
    step_value: Any
    options: dict[str, Any]


class HeldLogs:
    def __init__(self, trainer: Any) -> None:
        never_compile(HeldLogs, '_hold')
        self._collection = private.logged_values(trainer)
        self._calls: dict[tuple[str, str, int], list[_Call]] = {}
        self._part = Part()
        self._counts: Counter[tuple[str, str]] = Counter()

    def holding(self, part: Part) -> ContextManager[None]:
        self._part, self._counts = part, Counter()
        return patched(self._collection, 'log', self._hold)

    def _hold(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._counts[hook, name] += 1
        call = _Call(self._part, value, getattr(value, private.STEP_VALUE, None), options)
        self._calls.setdefault((hook, name, self._counts[hook, name]), []).append(call)

    def forget(self) -> None:
        self._calls.clear()

    def release(self) -> None:
        """The parts of a split batch are logged as one batch."""
        for (hook, name, _), calls in self._calls.items():
            value, options = calls[-1].value, calls[-1].options
            if len(calls) > 1 and options.get('batch_size') is not None:
                options = {**options, 'batch_size': sum(one.options['batch_size'] for one in calls)}
            if isinstance(value, Tensor):
                self._collection.log(hook, name, _joined(name, calls), **options)
                continue
            with patched(value, private.STEP_VALUE, _step_value(calls)):
                self._collection.log(hook, name, value, **options)
        self.forget()


def _joined(name: str, calls: Sequence[_Call]) -> Any:
    if len(calls) == 1:
        return calls[0].value
    reduction = calls[0].options.get('reduce_fx', 'mean')
    reduction = str(getattr(reduction, '__name__', reduction)).lower()
    if 'loss' in name:
        return sum(one.value * one.part.weight for one in calls)
    if reduction in ('sum', 'max', 'min'):
        return getattr(torch, reduction)(torch.stack([one.value for one in calls]))
    return mean_of([(one.part, one.value) for one in calls])


def _step_value(calls: Sequence[_Call]) -> Any:
    if len(calls) > 1 and all(isinstance(one.step_value, Tensor) for one in calls):
        return mean_of([(one.part, one.step_value) for one in calls])
    return calls[-1].step_value
