"""What every driver trains: a small network, its batches, and one fault."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BATCHES, SIZE, WINDOW, CLIP = 7, 4, 2, 0.1  # the last window has one batch
# Where a fault strikes: at this module's output, or at that output's gradient.
PHASES = dict(
    start=('stem', False),
    forward=('blocks.1.0', False),
    loss=('criterion', False),
    backward=('blocks.1.0', True),
    end_of_backward=('stem', True),
)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2))
                for _ in range(3)
            )
        )
        self.head, self.criterion = nn.Linear(8, 3), Criterion()

    def forward(self, rows, labels):
        return self.criterion(self.head(self.blocks(self.stem(rows))), labels)


class Criterion(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


@dataclass
class Job:
    """A driver calls `before_batch` ahead of each step, and leaves out the batches in `omit`.

    change: is applied once, in the `phase` of each batch in `at`, on the last rank.
    nan: these batches have a NaN on the last rank.
    options: for Guard or the callback.
    """

    folder: Path
    is_guarded: bool = True
    omit: tuple = ()
    nan: tuple = ()
    phase: str = 'forward'
    at: tuple = ()
    change: object = None
    options: dict = field(default_factory=dict)
    fired: int = 0
    _is_due: bool = False

    def net(self):
        torch.manual_seed(0)
        net = Net()
        name, in_backward = PHASES[self.phase]

        def on_output(module, args, output):
            if not in_backward:
                return self._apply(output)
            if output.requires_grad:
                output.register_hook(self._apply)
            return None

        net.get_submodule(name).register_forward_hook(on_output)
        return net

    def batches(self):
        """This rank's rows and labels, on the CPU."""
        drawn = dict(generator=torch.Generator().manual_seed(rank()))
        rows = torch.randn(BATCHES, SIZE, 8, **drawn)
        if rank() == world_size() - 1:
            rows[list(self.nan), 1, 0] = math.nan
        return list(zip(rows, torch.randint(3, (BATCHES, SIZE), **drawn)))

    def before_batch(self, index):
        self._is_due = index in self.at and rank() == world_size() - 1

    def _apply(self, value):
        if not self._is_due:
            return None
        self._is_due, self.fired = False, self.fired + 1
        return self.change(value)


def optimizer_for(parameters):
    return torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)


def closes_window(index):
    return (index + 1) % WINDOW == 0


def average_gradients(parameters):
    """For a reference that omits the batch in which DDP would have done it. FSDP has already."""
    for parameter in parameters if world_size() > 1 else ():
        if type(parameter.grad) is torch.Tensor:
            dist.all_reduce(parameter.grad.div_(world_size()))
