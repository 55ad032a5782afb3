"""What one step gives to `self.log`. It is undone with the step, and joined after a split."""

from __future__ import annotations

from collections import Counter
from typing import Any, ContextManager, NamedTuple

from torch import Tensor

from mmoom.batch.joining import Joiner
from mmoom.integrations.lightning import private
from mmoom.utils.patching import patched
from mmoom.utils.torch_patches import never_compile


class _Call(NamedTuple):
    """`value` is a tensor or a torchmetrics metric. A metric has a `step_value` too."""

    value: Any
    step_value: Any
    options: dict[str, Any]


class StepLogs:
    def __init__(self, trainer: Any) -> None:
        never_compile(StepLogs, '_record')
        self._collection = private.logged_values(trainer)
        self._log = self._collection.log
        # An entry replaces its tensors, and writes to none.
        self._before = {key: (one, dict(vars(one))) for key, one in self._collection.items()}
        self._calls: dict[tuple[str, str, int], list[_Call]] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def recording(self) -> ContextManager[None]:
        """Surrounds one part of a split batch."""
        self._counts.clear()
        return patched(self._collection, 'log', self._record)

    def undo(self) -> None:
        self._calls = {}
        for key in self._collection.keys() - self._before.keys():
            del self._collection[key]
        for entry, attributes in self._before.values():
            vars(entry).update(attributes)

    def log_as_one_batch(self, joiner: Joiner) -> None:
        if not (recorded := self._calls):
            return
        self.undo()
        terms = joiner.terms_among({key: [one.value for one in recorded[key]] for key in recorded})
        for key, calls in recorded.items():
            (hook, name, _), (value, _, options) = key, calls[-1]
            if options.get('batch_size') is not None:
                options = {**options, 'batch_size': sum(one.options['batch_size'] for one in calls)}
            if not isinstance(value, Tensor):
                step_value = joiner.joined([one.step_value for one in calls])
                with patched(value, private.STEP_VALUE, step_value):
                    self._log(hook, name, value, **options)
                continue
            values, reduction = [one.value for one in calls], options.get('reduce_fx', 'mean')
            reduction = str(getattr(reduction, '__name__', reduction)).lower()
            value = joiner.weighted(values) if key in terms else joiner.number(values, reduction)
            self._log(hook, name, value, **options)

    def _record(self, hook: str, name: str, value: Any, **options: Any) -> None:
        self._counts[hook, name] += 1
        call = _Call(value, getattr(value, private.STEP_VALUE, None), options)
        self._calls.setdefault((hook, name, self._counts[hook, name]), []).append(call)
        self._log(hook, name, value, **options)
