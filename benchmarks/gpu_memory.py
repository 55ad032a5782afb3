"""AutoBatchHook under CUDA's allocator: what a limit costs, and how far the update moves.

    python3 -m benchmarks --device cuda gpu_memory [MODEL ...]

A limit is a share of the memory that the stock run reserves. The time is that of the quickest of
the later steps. The distance is between two runs' first updates, as a share of the update's norm:
with torch's default kernels, and with its repeatable ones.
"""

from __future__ import annotations

import sys
import tempfile
import time
from typing import Any, Iterator, NamedTuple

import torch

from mmoom import TrainingStopped
from tests.support import card, devices, faults, runs

SHARES = (0.6, 0.33, 0.2)  # the last needs offloading
ON_A_GPU = dict(rtmdet_tiny=(8, 640), retinanet_r50=(8, 640))  # batch, side
SIMULATED = dict(rtmdet=(8, 320))


class Result(NamedTuple):
    update: torch.Tensor
    seconds: float
    reserved: int
    rescue: str
    flushes: int  # of the cache, in the last step


class Steps(faults.AroundStep):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def around(self, runner: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._weights(runner) if not self.seconds else None
        torch.cuda.synchronize()
        flushes, start = card.flushes(), time.perf_counter()
        outputs = step(*args, **kwargs)
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - start)
        self.flushes = card.flushes() - flushes
        if before is not None:
            self.update = self._weights(runner) - before
        return outputs

    def _weights(self, runner: Any) -> torch.Tensor:
        return torch.cat([p.detach().cpu().flatten() for p in runner.model.parameters()]).double()


def measure(
    model: str, batch: int, side: int, limit: int | None, repeatable: bool, iters: int = 4
) -> Result:
    devices.use_repeatable_kernels(repeatable)
    card.clear()
    steps = Steps()
    hooks = [dict(type='AutoBatchHook', memory_limit=limit)] if limit else []
    # Clipped, so that untrained weights survive a rate at which float32 resolves the update.
    optim = dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9), clip_grad=dict(max_norm=1))
    iters = 1 if repeatable else iters
    settings = dict(batch=batch, size=side, optim=optim, iters=iters, log_level='ERROR')
    with tempfile.TemporaryDirectory() as folder:
        run = runs.train(model, [*hooks, steps], work_dir=folder, **settings)
        plans = [event['plan'] for event in run.events('oom') if 'plan' in event]
    reserved = torch.cuda.memory_reserved()
    return Result(steps.update, min(steps.seconds), reserved, described(plans), steps.flushes)


def described(plans: list[dict[str, Any]]) -> str:
    if not plans:
        return 'none'
    chunks = max(plans[-1]['recompute'].values(), default=1)
    kinds = dict(split=plans[-1]['parts'] > 1, chunks=chunks > 1, offload='on_device' in plans[-1])
    return next((kind for kind, is_used in kinds.items() if is_used), 'recompute')


def rows(model: str, batch: int, side: int) -> Iterator[str]:
    stock = [measure(model, batch, side, None, repeatable) for repeatable in (False, True)]
    size = f'{stock[0].reserved / 2**20:,.0f} MiB, {stock[0].seconds * 1e3:.0f} ms'
    for share in (None, *SHARES):
        label = f'| {model}, {batch} x {side} px ({size}) | {f"{share:.0%}" if share else "none"} |'
        limit = share and int(share * stock[0].reserved)
        try:
            results = [measure(model, batch, side, limit, each) for each in (False, True)]
        except TrainingStopped:
            yield f'{label} stopped | | | |'
            continue
        distances = [
            f'{float((result.update - base.update).norm() / base.update.norm()):.1g}'
            for result, base in zip(results, stock)
        ]
        rescue = ', '.join(dict.fromkeys(result.rescue for result in results))
        slowdown = results[0].seconds / stock[0].seconds
        yield f'{label} {rescue} | {slowdown:.2f} | {" | ".join(distances)} |'


def main() -> None:
    if devices.name() == 'cpu':
        sys.exit('This benchmark needs --device cuda, or simulated.')
    models = ON_A_GPU if devices.name() == 'cuda' else SIMULATED
    print('| Model (stock) | Limit | Rescue | Time | Distance | With repeatable kernels |')
    print('|---' * 6 + '|')
    for model in sys.argv[1:] or models:
        for row in rows(model, *models.get(model, (8, 320))):
            print(row, flush=True)


if __name__ == '__main__':
    main()
