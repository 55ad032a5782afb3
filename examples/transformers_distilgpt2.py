"""Fine-tune distilgpt2 with the Trainer in half the memory, and through a batch whose loss is NaN.

It ends with the weights of a stock run that has all the memory and never sees that batch. It
downloads the model, and takes a few minutes on a CPU.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from mmoom.memory.tensor_meter import TensorMeter  # counts bytes, as a GPU's allocator does
from mmoom.transformers import GuardCallback

NAME, BATCH, LENGTH, STEPS = 'distilbert/distilgpt2', 1, 1024, 3


class WeightingTrainer(Trainer):
    """Each passage has a weight, as from a filter for quality."""

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        weight = inputs.pop('weight').mean()
        return weight * super().compute_loss(model, inputs, *args, **kwargs)


def passages() -> list[dict[str, Any]]:
    """From mmoom's own manual."""
    pages = sorted((Path(__file__).parents[1] / 'docs').glob('*.md'))
    tokens = AutoTokenizer.from_pretrained(NAME)(
        ''.join(page.read_text(encoding='utf-8') for page in pages),
        max_length=STEPS * BATCH * LENGTH,
        truncation=True,
    ).input_ids
    rows = torch.tensor(tokens).view(-1, LENGTH)
    return [dict(input_ids=row, labels=row, weight=1.0) for row in rows]


def train(model: Any, samples: list[Any], callbacks: list[TrainerCallback]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy='sequential',
            remove_unused_columns=False,
            optim='sgd',
            learning_rate=0.01,
            lr_scheduler_type='constant',
            logging_steps=1,
            save_strategy='no',
            disable_tqdm=True,
        )
        WeightingTrainer(model, arguments, train_dataset=samples, callbacks=callbacks).train()


def main() -> bool:
    samples = passages()
    reference = AutoModelForCausalLM.from_pretrained(NAME)
    with TensorMeter() as meter:
        meter.adopt(reference.parameters())
        train(reference, samples, [])
    print(f'The stock run needs {meter.peak >> 20} MiB. Now with {meter.peak // 2 >> 20} MiB:')

    samples[BATCH:BATCH] = [dict(samples[0], weight=float('nan'))] * BATCH  # a missing value
    model = AutoModelForCausalLM.from_pretrained(NAME)
    train(model, samples, [GuardCallback(memory_limit=meter.peak // 2)])

    are_same = all(map(torch.equal, model.parameters(), reference.parameters()))
    print(f'The same weights, bit for bit: {are_same}')
    return are_same


if __name__ == '__main__':
    raise SystemExit(not main())
