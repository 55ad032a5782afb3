"""The same model and batches in other libraries' loops."""

from __future__ import annotations

from typing import Any
from unittest import mock

import composer
import lightning
from accelerate.utils import find_executable_batch_size
from lightning.pytorch.tuner import Tuner
from torch import Tensor, nn

from benchmarks.peers.in_mmengine import Trained
from benchmarks.peers.task import BATCH, Task, loss_of, optimizer_for


class _ForComposer(composer.ComposerModel):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, batch: Any) -> Tensor:
        return loss_of(self.detector, batch)

    def loss(self, outputs: Tensor, batch: Any) -> Tensor:
        return outputs


def in_composer(task: Task) -> Trained:
    def split(batch: dict[str, list[Any]], size: int) -> list[dict[str, list[Any]]]:
        starts = range(0, len(batch['inputs']), size)
        return [{key: rows[at : at + size] for key, rows in batch.items()} for at in starts]

    model = task.model()
    # It refuses 'auto' without a GPU, though nothing behind that check needs one.
    with mock.patch('composer.trainer.trainer._is_auto_microbatching', return_value=True):
        trainer = composer.Trainer(
            model=_ForComposer(model),
            optimizers=optimizer_for(model),
            train_dataloader=composer.DataSpec(
                task.loader(BATCH),
                split_batch=split,
                get_num_samples_in_batch=lambda batch: len(batch['inputs']),
            ),
            max_duration='1ep',
            device='cpu',
            device_train_microbatch_size='auto',
            progress_bar=False,
        )
    try:
        with task.measured():
            trainer.fit()
    finally:
        trainer.close()
    parts = BATCH // trainer.state.device_train_microbatch_size
    return model, f'{parts} parts' * (parts > 1)


class _ForLightning(lightning.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        # The finder's first trial uses this size, whatever `init_val` says.
        self.task, self.detector, self.batch_size = task, task.model(), 1

    def training_step(self, batch: Any) -> Tensor:
        return loss_of(self.detector, batch)

    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch  # the model's preprocessor does that

    def train_dataloader(self) -> Any:
        return self.task.loader(self.batch_size)

    def configure_optimizers(self) -> Any:
        return optimizer_for(self, self.batch_size)


def in_lightning(task: Task) -> Trained:
    module = _ForLightning(task)
    trainer = lightning.Trainer(
        accelerator='cpu',
        max_epochs=1,
        default_root_dir=task.work_dir,
        barebones=True,
    )
    with task.measured():
        # It never tries `max_val` itself, and its margin then leaves BATCH.
        Tuner(trainer).scale_batch_size(module, mode='binsearch', init_val=1, max_val=BATCH + 1)
        trainer.fit(module)
    return module.detector, f'batch {module.batch_size}' * (module.batch_size < BATCH)


def in_accelerate(task: Task) -> Trained:
    model = task.model()
    initial = {name: value.clone() for name, value in model.state_dict().items()}

    @find_executable_batch_size(starting_batch_size=BATCH)
    def train(batch_size: int) -> int:
        model.load_state_dict(initial)  # its guide has each try build the model anew
        optimizer = optimizer_for(model, batch_size)
        for batch in task.loader(batch_size):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        return batch_size

    with task.measured():
        batch_size = train()
    return model, f'batch {batch_size}' * (batch_size < BATCH)
