"""A healthy step's time with GuardCallback over that without it, in Transformers and in Lightning.

The two runs are processes that share one core, and each counts its own CPU time.
"""

from __future__ import annotations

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

WARM_UP = 3  # the first two steps copy the whole model


class Clock:
    """From the start of one step to the start of the next, so no part of the loop is left out."""

    def __init__(self, barrier: Any) -> None:
        self.times: list[float] = []
        self._barrier, self._start = barrier, None

    def tick(self, *_: Any, **__: Any) -> None:
        if self._start is not None:
            self.times.append(time.process_time() - self._start)
        self._barrier.wait()
        self._start = time.process_time()


def distilgpt2(folder: str, steps: int, clock: Clock, options: Any) -> torch.nn.Module:
    """4 x 128 tokens, with the Trainer's own optimizer and clipping."""
    import transformers

    from mmoom.transformers import GuardCallback

    model = transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')
    texts = [dict(input_ids=row, labels=row) for row in torch.randint(50257, (4 * steps, 128))]
    timer = transformers.TrainerCallback()
    timer.on_step_begin = clock.tick
    arguments = transformers.TrainingArguments(
        folder, 4, num_train_epochs=1, use_cpu=True, save_strategy='no', disable_tqdm=True
    )
    callbacks = [timer] if options is None else [timer, GuardCallback(**options)]
    trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return model


def resnet18(folder: str, steps: int, clock: Clock, options: Any) -> torch.nn.Module:
    """8 x 224 px, with SGD and live BatchNorm."""
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback

    from examples.lightning_resnet18 import Classifier
    from mmoom.lightning import GuardCallback

    model, timer = Classifier().train(), LambdaCallback(on_train_batch_start=clock.tick)
    images = list(zip(torch.randn(8 * steps, 3, 224, 224), torch.randint(3, (8 * steps,))))
    trainer = lightning.Trainer(
        accelerator='cpu',
        max_epochs=1,
        callbacks=[timer] if options is None else [timer, GuardCallback(**options)],
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(images, 8))
    return model


MODELS = dict(distilgpt2=distilgpt2, resnet18=resnet18)


def one_side(name: str, steps: int, core: int, barrier: Any, options: Any) -> tuple[Any, str]:
    os.sched_setaffinity(0, {core})
    steady_the_cpu()
    torch.manual_seed(0)
    clock, weights = Clock(barrier), hashlib.sha1()
    with tempfile.TemporaryDirectory() as folder:
        model = MODELS[name](folder, WARM_UP + steps + 1, clock, options)
        assert any(Path(folder).glob('**/events_rank0.jsonl')) == (options is not None)
    for values in model.state_dict().values():
        weights.update(values.numpy().tobytes())
    return clock.times[WARM_UP:], weights.hexdigest()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--model', choices=MODELS, action='append')
    parser.add_argument('--pairs', type=int, default=20)
    parser.add_argument('--divergence', action='store_true')
    args = parser.parse_args()
    spawn, core = multiprocessing.get_context('spawn'), max(os.sched_getaffinity(0))
    print('| Model | Stock step | Added | Ratio | Its quartiles |\n|---|---|---|---|---|')
    for name in args.model or MODELS:
        with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
            barrier = manager.Barrier(2, timeout=600)
            sides = [
                pool.submit(one_side, name, args.pairs, core, barrier, options)
                for options in (None, dict(divergence=args.divergence))
            ]
            times, weights = zip(*(side.result() for side in sides))
        assert weights[0] == weights[1], 'the weights differ'
        stock, guarded = np.array(times)
        low, ratio, high = np.quantile(guarded / stock, [0.25, 0.5, 0.75])
        step, added = np.median(stock), np.median(guarded - stock) * 1000
        print(f'| {name} | {step:.2f} s | {added:.0f} ms | {ratio:.3f} | {low:.3f}, {high:.3f} |')


if __name__ == '__main__':
    main()
