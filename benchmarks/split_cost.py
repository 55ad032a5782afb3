"""What an exact split costs in multiply-adds, on the simulated device.

    python3 -m benchmarks --device simulated split_cost [PERCENT ...]

Narrowed RetinaNet, whose BatchNorm is frozen, trains on batches of 8 x 192 px. The card holds what
stays between steps, and a share of what the stock step allocates on top: 40% by default. Each run
must end with the stock run's weights, up to rounding.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from mmoom.utils.torch_private import OperatorMode
from tests.support import card, faults, runs
from tests.support.simulated_cuda import memory

STEPS, _STEADY_STEPS = 12, 6
ROUNDING = 1e-5  # of the update's norm


class MultiplyAdds(OperatorMode):
    """Those of convolutions and matrix products that got their memory."""

    total = 0

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if count := flop_registry.get(operator.overloadpacket):
            self.total += count(*args, **kwargs, out_val=result) // 2
        return result


class Costs(faults.AroundStep):
    def __init__(self) -> None:
        super().__init__()
        self.multiply_adds: list[int] = []
        self.failures: list[int] = []

    def around(self, runner: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        counter, failures = MultiplyAdds(), card.failed_allocations()
        with counter:
            outputs = step(*args, **kwargs)
        self.multiply_adds.append(counter.total)
        self.failures.append(card.failed_allocations() - failures)
        return outputs


def weights_of(runner: Any) -> torch.Tensor:
    return torch.cat([one.detach().cpu().flatten() for one in runner.model.parameters()]).double()


def train(folder: Path, hooks: list[Any]) -> tuple[runs.Run, torch.Tensor]:
    """The run, and how far it moved the weights."""
    card.clear()
    first: list[torch.Tensor] = []
    hooks = [*hooks, runs.Call(before_train=lambda runner: first.append(weights_of(runner)))]
    settings: dict[str, Any] = dict(batch=8, size=192, iters=STEPS, log_level='ERROR')
    run = runs.train('retinanet', hooks, work_dir=folder, **settings)
    return run, weights_of(run.runner) - first[0]


def row(folder: Path, share: float, size: float, stock_step: float, expected: torch.Tensor) -> str:
    costs = Costs()
    with card.of_size(size):
        run, update = train(folder, [dict(type='AutoBatchHook'), costs])
    distance = float((update - expected).norm() / expected.norm())
    assert distance <= ROUNDING, distance
    steady = statistics.median(costs.multiply_adds[-_STEADY_STEPS:])
    once = sum(costs.multiply_adds) - STEPS * steady
    plan = [event['plan'] for event in run.events('oom') if 'plan' in event][-1]
    how = 'offloaded' if 'on_device' in plan else 'recomputed'
    how = f'{plan["parts"]} parts' if plan['parts'] > 1 else how
    figures = f'{steady / stock_step:.2f} | {once / stock_step:.1f} steps'
    return (
        f'| {share:.0%} | {how} | {figures} | {sum(map(bool, costs.failures))} | {distance:.0e} |'
    )


def main(shares: list[float]) -> None:
    print('| Memory | Rescue | A steady step | Spent once | Steps with a failure | Distance |')
    print('|---' * 6 + '|')
    memory.fragments = False  # a narrowed model is smaller than one of the allocator's segments
    with tempfile.TemporaryDirectory() as name:
        folder, costs, peaks = Path(name), Costs(), faults.Peaks()
        expected = train(folder, [costs, peaks])[1]
        stock_step = statistics.median(costs.multiply_adds)
        for share in shares:
            size = peaks.between + share * (peaks.peak - peaks.between)
            print(row(folder, share, size, stock_step, expected), flush=True)


if __name__ == '__main__':
    main([float(percent) / 100 for percent in sys.argv[1:] or ['40']])
