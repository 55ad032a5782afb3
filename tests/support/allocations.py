"""Fail one allocation of a run: the first, then the second, and so on. mmoom's own count too."""

import math
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from mmoom import Guard, TrainingStopped
from mmoom.utils.torch_private import OperatorMode, is_view, written_arguments
from mmoom.utils.trees import tensors_in
from tests.support import devices, faults, runs
from tests.support.random_models import Momentum

_CAUSES = ("Memory ran out in the optimizer's step", 'memory is too full even for')


class FailsOnce(OperatorMode):
    """Counts the operators that allocate, and fails that of this number."""

    def __init__(self, number):
        super().__init__()
        self.number, self.count = number, 0

    def dispatch(self, operator, args, kwargs):
        if is_view(operator) or written_arguments(operator, args, kwargs):
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        if any(tensor.numel() for tensor in tensors_in(result)):
            self.count += 1
            if self.count == self.number:
                del result
                raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')
        return result


def with_guard(mode, during, bad=None, accumulate=1, fails=0):
    """`during`: the steps that the mode sees. `fails`: how often the first runs out anyway."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.1), nn.Tanh())
        for _ in range(2)
    ]
    model = nn.Sequential(*blocks, Momentum('data')).to(devices.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    guard = Guard(model, optimizer, accumulate=accumulate, clip_grad_norm=1.0, exact_only=True)
    rows, labels = torch.randn(4, 4, 8).to(devices.device()), torch.arange(4).to(devices.device())
    if bad is not None:
        rows[bad, 0, 0] = math.nan
    left = [0]

    def fail(_):
        left[0] -= 1
        if left[0] >= 0:
            faults.fail_allocation()

    model[0][0].weight.register_hook(fail)
    for step, batch in enumerate(rows):
        left[0] = fails * (step == during[0])
        with mode if step in during else torch.enable_grad():
            guard.step(lambda x, y: F.cross_entropy(model(x), y), batch, labels)
    return model.state_dict()


def with_hooks(mode, during, bad=None, hooks=runs.ALL_HOOKS):
    class Within(faults.AroundStep):
        def around(self, runner, step, *args, **kwargs):
            with mode if runner.iter in during else torch.enable_grad():
                return step(*args, **kwargs)

    dataset = dict(faults={} if bad is None else {2 * bad: 'nan'})
    with tempfile.TemporaryDirectory() as folder:
        settings = dict(
            iters=3, size=8, changes=dict(depth=2), dataset=dataset, log_level='CRITICAL'
        )
        return runs.train('toy', [*hooks, Within()], work_dir=Path(folder), **settings).weights


RUNS = {
    'the first step': lambda mode: with_guard(mode, [0]),
    'a later step': lambda mode: with_guard(mode, [2]),
    'accumulation': lambda mode: with_guard(mode, [2, 3], accumulate=2),
    'a NaN batch': lambda mode: with_guard(mode, [1], bad=1, accumulate=2),
    'a rescue': lambda mode: with_guard(mode, [1], fails=1),
    "the Runner's step": lambda mode: with_hooks(mode, [1]),
    "the Runner's NaN batch": lambda mode: with_hooks(mode, [1], bad=1),
}


def sweep(name, stride=1):
    """Count how the runs ended. Any other end is an AssertionError."""
    counting, ends = FailsOnce(0), Counter()
    expected = RUNS[name](counting)
    for number in range(1, counting.count + 1, stride):
        try:
            runs.assert_same(RUNS[name](FailsOnce(number)), expected)
            ends['clean'] += 1
        except TrainingStopped as stop:
            assert any(cause in str(stop) for cause in _CAUSES), f'allocation {number}: {stop}'
            ends['stopped'] += 1
        except Exception as error:
            raise AssertionError(f'allocation {number} of {name}') from error
    return ends
