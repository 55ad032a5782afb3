"""What NaNSkipHook and DivergenceHook do in validation and testing."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mmengine.evaluator import Evaluator
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmoom.hooks.base import BaseHook
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.misfit_targets import TargetCheck
from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.runner import journal_of, loop_of
from mmoom.integrations.mmengine.validation_samples import validation_samples_of
from mmoom.nonfinite.predictions import PredictionWatch
from mmoom.utils.patching import Interception

_TASK = 'check the predictions'


class NonFiniteHook(BaseHook):
    """Reports non-finite predictions and bad samples."""

    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._watch: PredictionWatch | None = None
        self._interception, self._scoring = Interception(), Interception()

    def before_val(self, runner: Runner) -> None:
        if self._is_first(runner, NonFiniteHook) and (samples := validation_samples_of(runner)):
            samples.begin()

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._watch_step(runner, 'val', batch_idx)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._watch_step(runner, 'test', batch_idx)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._judge(runner, 'val', batch_idx, data_batch, outputs)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._judge(runner, 'test', batch_idx, data_batch, outputs)

    def after_val(self, runner: Runner) -> None:
        if samples := validation_samples_of(runner):
            samples.end()
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.summarise()

    after_test = after_val

    def _watch_step(self, runner: Runner, phase: str, batch_idx: int) -> None:
        if not self._is_first(runner, NonFiniteHook):
            return
        journal = journal_of(runner, phase, batch_idx)
        if batch_idx == 0 or self._watch is None:
            is_eager = not runner.cfg.get('compile')  # or each wrapper would be compiled too
            self._watch = PredictionWatch(unwrapped(runner.model), journal, is_eager)
            self._targets = TargetCheck(runner, phase)
        watching = self._watch.watching

        def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with watching():
                return step(*args, **kwargs)

        self._interception.arm(runner.model, f'{phase}_step', around)
        evaluator = getattr(loop_of(runner, phase), 'evaluator', None)
        if getattr(type(evaluator), 'process', None) is Evaluator.process:
            process = functools.partial(self._targets.process, batch_idx)
            self._scoring.arm(evaluator, 'process', process)

    def _judge(self, runner: Runner, phase: str, batch_idx: int, data: Any, outputs: Any) -> None:
        self._interception.disarm()
        self._scoring.disarm()
        if self._watch is None:
            return
        with journal_of(runner, phase, batch_idx).optional(_TASK):
            is_half = bool(getattr(loop_of(runner, phase), 'fp16', False))
            advice = f'It ran in half precision: try {phase}_cfg.fp16=False.' * is_half
            items = outputs if isinstance(outputs, (list, tuple)) else [outputs]
            predictions = list(map(_predicted, items))
            self._watch.judge(predictions, MMBatch(data).samples, advice)


def _predicted(item: Any) -> Any:
    """A data sample has the targets too, where a NaN can stand for a missing value."""
    if not isinstance(item, BaseDataElement):
        return getattr(item, 'tensor', item)
    return [
        _predicted(value)
        for name, value in item.items()
        if not name.startswith(('gt_', 'ignored_'))
    ]
