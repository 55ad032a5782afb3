"""Fine-tune a detector on BCCD with and without faults, and print a table for docs/measurements.md.

Each run takes three to six minutes on one core. Runs that have ended in the work folder are reused,
so empty it after changing the code.
"""

from __future__ import annotations

import statistics
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.torch import load_file

from benchmarks.bccd.runs import Result, train


class Way(NamedTuple):
    name: str
    seeds: int
    options: dict[str, Any]


def hook(kind: str, **arguments: Any) -> dict[str, Any]:
    key = f'default_hooks.{kind.split(".")[-1]}'
    return {f'{key}.{name}': value for name, value in dict(type=kind, **arguments).items()}


def guarded(**limit: int) -> dict[str, Any]:
    others = {**hook('mmoom.NaNSkipHook'), **hook('mmoom.MemoryLeakHook')}
    return {**hook('mmoom.AutoBatchHook', **limit), **others}


def ways(peak: int) -> list[Way]:
    poison, half = hook('PoisonHook'), peak // 2
    cap, split = hook('MemoryCapHook', limit=f'{half}B'), hook('AtMost', samples=2)
    return [
        Way('Stock, clean', 5, {}),
        Way('Stock, poisoned, half the memory', 1, {**poison, **cap}),
        Way('Stock, poisoned', 1, poison),
        Way('mmoom, poisoned, half the memory', 5, {**poison, **guarded(memory_limit=half)}),
        Way('mmoom, clean, split into pairs', 3, {**split, **guarded()}),
    ]


def stock_peak(folder: Path, environment: dict[str, str]) -> int:
    """The bytes of all tensors at a step's peak, with the weights and the optimizer's state."""
    short = {'train_cfg.max_iters': 3, 'param_scheduler': None, 'randomness.seed': 0}
    result = train(folder, environment, {**short, **guarded(memory_limit=2**40)})
    return next(event['peak'] for event in result.events if event['kind'] == 'headroom')


def row(way: Way, results: list[Result]) -> str:
    finals = [result.final for result in results]
    scores = ', '.join('dies' if final is None else f'{final:.3f}' for final in finals)
    mean = '' if None in finals else f'{statistics.mean(finals):.3f}'
    events = results[0].events
    skipped = sum(event['action'] == 'skip' for event in events)
    parts = max((event['plan']['parts'] for event in events if 'plan' in event), default=1)
    rescues = f'{skipped} skipped, {parts} parts' if events else ''
    return f'| {way.name} | {scores} | {mean} | {rescues} |'


def plot(results: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout='constrained')
    curves, finals = figure.subplots(1, 2, width_ratios=[3, 1])
    colours = ['#777777', '#000000', '#d55e00', '#0072b2', '#009e73']
    for place, ((name, runs), colour) in enumerate(zip(results.items(), colours)):
        for seed, run in enumerate(runs):
            style = dict(color=colour, label=None if seed else name, linewidth=1.2)
            if not run.finished:
                curves.plot([1], [0], 'x', **dict(style, label=f'{name}: dies'))
                continue
            curves.plot(list(run.curve), list(run.curve.values()), **style)
            if run.final:
                finals.plot([place], [run.final], 'o', color=colour)
    curves.set(xlabel='Iteration', ylabel='mAP at IoU 0.5', title='BCCD test set, a line a seed')
    curves.legend(loc='center right', frameon=False)
    finals.set(title='Ends above 0', xticks=[])
    finals.margins(0.2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = ArgumentParser(prog='python3 -m benchmarks bccd', description=__doc__)
    parser.add_argument('folder', type=Path, help='the BCCD set, in Pascal VOC layout')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/bccd'))
    parser.add_argument('--jobs', type=int, default=2, help='runs side by side')
    args = parser.parse_args()
    if not (args.folder / 'ImageSets' / 'Main' / 'trainval.txt').is_file():
        sys.exit(f'{args.folder} has no ImageSets/Main/trainval.txt, so it is not the BCCD set.')
    work_dir = args.work_dir.resolve()
    work_dir.mkdir(parents=True, exist_ok=True)

    backbone = work_dir / 'resnet18.pth'  # timm and mmdet name a ResNet's weights alike
    torch.save(load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors')), backbone)
    environment = dict(BCCD_FOLDER=str(args.folder.resolve()), BCCD_BACKBONE=str(backbone))
    peak = stock_peak(work_dir / 'peak', environment)

    def run(way: Way, seed: int) -> Result:
        folder = work_dir / f'{way.name.replace(",", "").replace(" ", "_")}_{seed}'.lower()
        return train(folder, environment, {**way.options, 'randomness.seed': seed})

    print(f'The stock step peaks at {peak / 2**20:.0f} MiB.\n')
    print('| Run | mAP by seed | Mean | Rescues |\n|---|---|---|---|')
    results = {}
    with ThreadPoolExecutor(args.jobs) as pool:
        pending = [(w, [pool.submit(run, w, seed) for seed in range(w.seeds)]) for w in ways(peak)]
        for way, futures in pending:
            results[way.name] = [future.result() for future in futures]
            print(row(way, results[way.name]), flush=True)
    plot(results, work_dir / 'training.png')


if __name__ == '__main__':
    main()
