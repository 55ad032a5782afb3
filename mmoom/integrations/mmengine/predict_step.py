"""Run a model's own `val_step` or `test_step` on a part of a batch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import nn

from mmoom.batch.base import Part
from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.oom.evaluation import Inference


class PredictStep(Inference):
    def __init__(self, model: nn.Module, name: str, step: Callable[[Any], Any], data: Any) -> None:
        self.batch: MMBatch = MMBatch(data)
        self._step = step
        self._name = f'{type(model).__name__}.{name}'
        is_default = getattr(type(model), name) is getattr(BaseModel, name)
        self._preprocessor: Any = model.data_preprocessor if is_default else None

    def run(self, part: Part) -> Any:
        with self.batch.serving(part, self._preprocessor) as data:
            return self._step(data)

    def join(self, outputs: Sequence[Any], parts: Sequence[Part]) -> Any:
        predictions, losses = [], []
        for output, part in zip(outputs, parts):
            items = list(output) if isinstance(output, (list, tuple)) else []
            # mmengine lets a step append its validation losses to the predictions.
            if items and isinstance(items[-1], BaseDataElement) and items[-1].keys() == ['loss']:
                losses.append((items.pop().loss, part.share))
            if len(items) != len(part.samples or ()):
                raise TrainingStopped(
                    f"The batch doesn't fit in memory, and {self._name} doesn't return one "
                    "prediction a sample, so its parts can't be joined. Lower the batch size."
                )
            predictions += items
        if losses:
            mean = {
                key: sum(_mean(loss[key]) * share for loss, share in losses) for key in losses[0][0]
            }
            predictions.append(BaseDataElement(loss=mean))
        return predictions


def _mean(loss: Any) -> Any:
    return sum(loss) / len(loss) if isinstance(loss, list) else loss
