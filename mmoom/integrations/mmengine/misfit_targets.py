"""Find the sample that a metric fails on because its mask has another size than its image."""

from __future__ import annotations

import logging
from typing import Any, Callable, Sequence

from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, PixelData

from mmoom.batch.samples import Sample, as_event
from mmoom.data.messages import CHECK_ADVICE, account_of
from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.batch_layout import select
from mmoom.integrations.mmengine.runner import journal_of, loop_of
from mmoom.integrations.mmengine.validation_samples import validation_samples_of
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.oom.evaluation_state import metric_state
from mmoom.rollback.snapshot import Snapshot
from mmoom.utils.text import listed


class TargetCheck:
    """For one evaluation. A size is blamed only if the metrics fail with it, and not without it."""

    def __init__(self, runner: Runner, phase: str) -> None:
        self._runner, self._phase = runner, phase
        self._takes_any_size = False

    def process(
        self, batch_idx: int, process: Callable[..., Any], data_samples: Any, data_batch: Any = None
    ) -> Any:
        journal = journal_of(self._runner, self._phase, batch_idx)
        flaws: dict[int, str] = {}
        states, inputs = [], None
        with journal.optional('check the sizes of the masks'):
            if not self._takes_any_size and (found := _misfits(data_samples)):
                metrics = loop_of(self._runner, self._phase).evaluator.metrics
                inputs = Snapshot.of([data_samples, data_batch], with_large=True)
                states, flaws = list(map(metric_state, metrics)), found
        try:
            result = process(data_samples=data_samples, data_batch=data_batch)
            self._takes_any_size |= bool(flaws)
            return result
        except TrainingStopped:
            raise
        except Exception as error:
            samples: list[Sample] = []
            with journal.optional("describe a batch's samples"):
                samples = MMBatch(data_batch).samples()
            if not flaws or is_out_of_memory(error) or len(samples) != len(data_samples):
                names = listed([sample.name for sample in samples]) or 'its samples'
                journal.say(f'a metric raised {type(error).__name__} on {names}.', logging.ERROR)
                raise
            cause = error
        bad = {row: samples[row] for row in flaws}
        for row, sample in bad.items():
            sample.flaws = [f'{flaws[row]}, on which a metric raised {cause!r:.200}']
        if inputs is not None:  # a metric may have changed them in place
            inputs.restore()
        is_restored = all(state.restore() for state in states)
        if is_restored and (rest := [row for row in range(len(samples)) if row not in bad]):
            others = [data_samples[row] for row in rest]
            process(data_samples=others, data_batch=select(data_batch, rest))
        counted = validation_samples_of(self._runner) if self._phase == 'val' else None
        if is_restored and counted is not None and counted.can_leave_out(len(samples)):
            return counted.leave_out(bad)
        blamed = list(bad.values())
        message = f'The evaluation stopped. {account_of(blamed)} {CHECK_ADVICE}'
        raise journal.stop('data', message, samples=as_event(blamed)) from cause


def _misfits(data_samples: Sequence[Any]) -> dict[int, str]:
    found = {}
    for row, sample in enumerate(data_samples if isinstance(data_samples, (list, tuple)) else ()):
        fields = dict(sample.items()) if isinstance(sample, BaseDataElement) else {}
        for name, target in fields.items():
            predicted = fields.get(f'pred_{name[3:]}') if name.startswith('gt_') else None
            are_masks = isinstance(target, PixelData) and isinstance(predicted, PixelData)
            if are_masks and (sizes := _sizes(target, predicted))[0] != sizes[1]:
                found[row] = f'a mask of {sizes[0]}, where its prediction is {sizes[1]}'
    return found


def _sizes(*masks: Any) -> list[str]:
    return ['x'.join(map(str, mask.shape or ())) for mask in masks]
