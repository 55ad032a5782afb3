"""What every method is given, and how its run is measured."""

from __future__ import annotations

import re
import statistics
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch
from mmengine.dataset import pseudo_collate
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from benchmarks.step_times import started
from mmoom.memory.tensor_meter import TensorMeter
from tests.support import data, runs

BATCH, BATCHES, SIZE = 8, 10, 192
_STEADY_BATCHES = 6
POISONED_BATCH = 2
SGD = dict(lr=1e-4, momentum=0.9)


class CudaLikeMeter(TensorMeter):
    """Fails in CUDA's words, since some peers know no others, and gives the cap as CUDA does."""

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        try:
            return super().dispatch(operator, args, kwargs)
        except RuntimeError as error:
            message = str(error).replace('CPU out of', 'CUDA out of')
            raise RuntimeError(
                re.sub(r'memory_limit allows (.*)\.', r'\1 allowed.', message)
            ) from None


@dataclass
class Task:
    """Train one epoch, from the same weights each time. `steady` is a late batch's seconds."""

    model_name: str
    work_dir: str
    limit: float = float('inf')
    poisoned: bool = False
    peak: int = 0
    seconds: float = 0.0
    steady: float = 0.0
    batch_size: int = BATCH

    def runner(
        self, hooks: Sequence[Any] = (), parts: int = 1, changes: dict[str, Any] | None = None
    ) -> Runner:
        """One that is about to take its first step. `parts` batches make one update."""
        run = runs.build(
            self.model_name,
            hooks,
            work_dir=self.work_dir,
            iters=BATCHES * parts,
            epochs=1,
            batch=BATCH // parts,
            size=SIZE,
            changes=changes,
            dataset=dict(faults=self._faults),
            optim=dict(optimizer=dict(type='SGD', **SGD), accumulative_counts=parts),
            log_level='ERROR',
        )
        return started(run.runner)

    def model(self) -> nn.Module:
        return self.runner().model

    def loader(self, batch_size: int) -> DataLoader:
        self.batch_size = batch_size
        dataset = data.Rectangles(BATCH * BATCHES, SIZE, 'mmdet', self._faults)
        return DataLoader(dataset, batch_size, collate_fn=pseudo_collate)

    @contextmanager
    def measured(self) -> Iterator[None]:
        meter, start = CudaLikeMeter(self.limit), time.process_time()
        updates: list[float] = []
        hook = register_optimizer_step_post_hook(lambda *_: updates.append(time.process_time()))
        with hook, meter:
            yield
        self.peak, self.seconds = meter.peak, time.process_time() - start
        late = updates[-1 - _STEADY_BATCHES * BATCH // self.batch_size :]
        one_update = statistics.median(b - a for a, b in zip(late, late[1:]))
        self.steady = one_update * BATCH / self.batch_size

    @property
    def _faults(self) -> dict[int, str]:
        return {POISONED_BATCH * BATCH: 'nan'} if self.poisoned else {}


def optimizer_for(model: nn.Module, batch_size: int = BATCH) -> torch.optim.Optimizer:
    """A smaller batch takes more steps, so its rate is scaled down as a careful user would."""
    return torch.optim.SGD(model.parameters(), **dict(SGD, lr=SGD['lr'] * batch_size / BATCH))


def loss_of(model: Any, batch: dict[str, Any]) -> Tensor:
    return model.parse_losses(model(**model.data_preprocessor(batch, True), mode='loss'))[0]
