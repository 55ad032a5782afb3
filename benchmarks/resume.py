"""Runs that are killed and resumed, beside runs that aren't.

python3 -m benchmarks resume kills [RUNS]    200 small runs, killed at random
python3 -m benchmarks resume time            how long a resume takes, early and late in a run
python3 -m benchmarks resume bccd FOLDER     two detectors in mmdet's train.py
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch

from mmoom.resume.loader import ResumableLoader
from tests.end_to_end.killed_detector import assert_kills_change_nothing
from tests.support import devices, jobs
from tests.support.resumable import RESUME, Kill, Rows, Setup

_RANKS = (1, 1, 2, 1, 3)


def kills(runs: str = '200') -> None:
    same: Counter[int] = Counter()
    total: Counter[int] = Counter()
    sent: Counter[Any] = Counter()
    for seed in range(int(runs)):
        ranks = _RANKS[seed % len(_RANKS)]
        with tempfile.TemporaryDirectory() as folder:
            outcomes, expected, its_kills = jobs.killed_at_random(seed, ranks, Path(folder))
        total[ranks] += 1
        same[ranks] += outcomes == expected
        sent.update(its_kills)
        if outcomes != expected:
            print(f'Seed {seed} differs after {its_kills}: {outcomes} and {expected}', flush=True)
    print('| Ranks | Runs | Same weights, EMA and best checkpoint |\n|---|---|---|')
    for ranks in sorted(total):
        print(f'| {ranks} | {total[ranks]} | {same[ranks]} |')
    print(f'\n{sum(sent.values())} kills: {dict(sent)}')


def seconds_to_resume(iteration: int, batches: dict[str, Any]) -> float:
    """From the start of `train` to the first step, in CPU seconds."""
    rows = Rows(118_000)  # as many as COCO has
    setup = Setup(False, 10**6, 2, checkpoint=None, loader=lambda _: dict(batches, dataset=rows))
    with tempfile.TemporaryDirectory() as folder:
        with suppress(SystemExit):
            setup.train(folder, [RESUME], {('step', 1): Kill()})
        _move_to(iteration, Path(folder, 'mmoom_resume.pth'), setup)
        moments = [time.process_time()]
        at = {('step', 1): lambda: (moments.append(time.process_time()), Kill()())}
        with suppress(SystemExit):
            setup.train(folder, [RESUME], at, resume=True)
    return moments[1] - moments[0]


def _move_to(iteration: int, file: Path, setup: Setup) -> None:
    """Draw the indices of that many batches, in place of training on them."""
    checkpoint = torch.load(file, weights_only=False)
    loader = setup.build(file.parent / 'other').train_dataloader
    resumable = ResumableLoader(loader)
    batches: Any = iter(loader)
    batches.skip(iteration)
    stored = checkpoint['mmoom_resume']
    stored['ranks'][0]['loaders']['train'] = resumable.state(batches)
    checkpoint['meta']['iter'] = stored['place']['iteration'] = iteration
    torch.save(checkpoint, file)


def resume_time() -> None:
    by_shape = importlib.import_module('mmdet.datasets.samplers').AspectRatioBatchSampler
    print('| Batches | At iteration 100 | At 100,000 |\n|---|---|---|')
    for name, batches in {
        'of 2': dict(batch_size=2),
        'of 16, by aspect ratio': dict(batch_size=16, batch_sampler=dict(type=by_shape)),
        'of 64': dict(batch_size=64),
    }.items():
        with open(os.devnull, 'w') as nowhere, redirect_stdout(nowhere):
            early, late = (seconds_to_resume(at, batches) for at in (100, 100_000))
        print(f'| {name} | {early:.2f} s | {late:.2f} s |', flush=True)


def bccd(data: str) -> None:
    for model in ('faster_rcnn', 'yolox'):
        with tempfile.TemporaryDirectory() as folder:
            classes = ('RBC', 'WBC', 'Platelets')
            assert_kills_change_nothing(model, Path(data).resolve(), classes, 9, Path(folder))
        print(f'{model} on {devices.description()}: the same weights and EMA.', flush=True)


if __name__ == '__main__':
    parts: dict[str, Any] = dict(kills=kills, time=resume_time, bccd=bccd)
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
