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


def passages() -> list[dict[str, torch.Tensor]]:
    """From mmoom's own manual."""
    pages = sorted((Path(__file__).parents[1] / 'docs').glob('*.md'))
    tokens = AutoTokenizer.from_pretrained(NAME)(
        ''.join(page.read_text(encoding='utf-8') for page in pages),
        max_length=STEPS * BATCH * LENGTH,
        truncation=True,
    ).input_ids
    return [dict(input_ids=row, labels=row) for row in torch.tensor(tokens).view(-1, LENGTH)]


def train(model: Any, samples: list[Any], callbacks: list[TrainerCallback]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy='sequential',
            optim='sgd',
            learning_rate=0.01,
            lr_scheduler_type='constant',
            logging_steps=1,
            save_strategy='no',
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=samples, callbacks=callbacks).train()


def main() -> bool:
    samples = passages()
    reference = AutoModelForCausalLM.from_pretrained(NAME)
    with TensorMeter() as meter:
        meter.adopt(reference.parameters())
        train(reference, samples, [])
    print(f'The stock run needs {meter.peak >> 20} MiB. Now with {meter.peak // 2 >> 20} MiB:')

    # When a prompt fills the context, no label is left, and the loss is 0 / 0.
    no_labels = dict(samples[0], labels=torch.full((LENGTH,), -100))
    samples[BATCH:BATCH] = [no_labels] * BATCH
    model = AutoModelForCausalLM.from_pretrained(NAME)
    train(model, samples, [GuardCallback(memory_limit=meter.peak // 2)])

    are_same = all(map(torch.equal, model.parameters(), reference.parameters()))
    print(f'The same weights, bit for bit: {are_same}')
    return are_same


if __name__ == '__main__':
    raise SystemExit(not main())
