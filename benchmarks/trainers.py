"""A healthy step's time with GuardCallback over that without it, in Transformers and in Lightning.

Two processes take the same steps on one core, and each counts its own CPU time. One process can be
several percent faster than its twin. So they take turns: in each step, the callback is off in one.
"""

from __future__ import annotations

import functools
import hashlib
import multiprocessing
import os
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.step_times import steady_the_cpu
from mmoom.events.file import read_events

WARM_UP = 4  # the first two guarded steps copy the whole model


class Clock:
    """From the start of one step to the start of the next, so no part of the loop is left out."""

    def __init__(self, barrier: Any, side: int) -> None:
        self.times: list[float] = []
        self._barrier, self._side, self._start = barrier, side, None

    def is_next_guarded(self) -> bool:
        if self._start is not None:
            self.times.append(time.process_time() - self._start)
        self._barrier.wait()
        self._start = time.process_time()
        return len(self.times) % 2 == self._side


def distilgpt2(folder: str, steps: int, clock: Clock) -> torch.nn.Module:
    """4 x 128 tokens, with the Trainer's own optimizer and clipping."""
    import transformers

    from mmoom.transformers import GuardCallback

    model = transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')
    texts = [dict(input_ids=row, labels=row) for row in torch.randint(50257, (4 * steps, 128))]
    timer, wrappers = transformers.TrainerCallback(), []

    def take_turn(*_: Any, **__: Any) -> None:
        wrappers.append(vars(trainer).get('training_step'))
        stock = functools.partial(transformers.Trainer.training_step, trainer)
        trainer.training_step = wrappers[0] if clock.is_next_guarded() else stock

    timer.on_step_begin = take_turn
    arguments = transformers.TrainingArguments(
        folder, 4, num_train_epochs=1, use_cpu=True, save_strategy='no', disable_tqdm=True
    )
    callbacks = [timer, GuardCallback()]
    trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return model


def resnet18(folder: str, steps: int, clock: Clock) -> torch.nn.Module:
    """8 x 224 px, with SGD and live BatchNorm."""
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback

    from examples.lightning_resnet18 import Classifier
    from mmoom.lightning import GuardCallback

    def take_turn(*_: Any) -> None:
        trainer.callbacks = [timer, guard] if clock.is_next_guarded() else [timer]

    model, guard = Classifier().train(), GuardCallback()
    timer = LambdaCallback(on_train_batch_start=take_turn)
    images = list(zip(torch.randn(8 * steps, 3, 224, 224), torch.randint(3, (8 * steps,))))
    trainer = lightning.Trainer(
        accelerator='cpu',
        max_epochs=1,
        callbacks=[timer, guard],
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(images, 8))
    return model


MODELS = dict(distilgpt2=distilgpt2, resnet18=resnet18)


def one_side(name: str, steps: int, core: int, barrier: Any, side: int) -> tuple[Any, str]:
    os.sched_setaffinity(0, {core})
    steady_the_cpu()
    torch.manual_seed(0)
    clock, weights = Clock(barrier, side), hashlib.sha1()
    with tempfile.TemporaryDirectory() as folder:
        model = MODELS[name](folder, WARM_UP + steps + 1, clock)
        [file] = Path(folder).glob('**/events_rank0.jsonl')
        guarded = sum(event['kind'] == 'loss' for event in read_events(file))
    assert guarded == (WARM_UP + steps + 2 - side) // 2, 'the steps were not guarded in turn'
    for values in model.state_dict().values():
        weights.update(values.numpy().tobytes())
    return clock.times[WARM_UP:], weights.hexdigest()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--model', choices=MODELS, action='append')
    parser.add_argument('--pairs', type=int, default=10, help='of steps')
    args = parser.parse_args()
    spawn, core = multiprocessing.get_context('spawn'), max(os.sched_getaffinity(0))
    print('| Model | Stock step | Added | Ratio | Its quartiles |\n|---|---|---|---|---|')
    for name in args.model or MODELS:
        with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
            barrier = manager.Barrier(2, timeout=600)
            sides = [
                pool.submit(one_side, name, 2 * args.pairs, core, barrier, side) for side in (0, 1)
            ]
            times, weights = zip(*(side.result() for side in sides))
        assert weights[0] == weights[1], 'the weights differ'
        first, second = np.array(times)
        ratios = np.sqrt(first[::2] / second[::2] * second[1::2] / first[1::2])
        low, ratio, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        step = np.median([second[::2], first[1::2]])
        added = step * (ratio - 1) * 1000
        print(f'| {name} | {step:.2f} s | {added:.0f} ms | {ratio:.3f} | {low:.3f}, {high:.3f} |')


if __name__ == '__main__':
    main()
