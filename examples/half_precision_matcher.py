"""An fp16 overflow trips `assert not isnan(cost)` in a Hungarian matcher.

mmoom runs the step again in fp32, and names the layer. On a CPU it needs torch 2.3 or later.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

import mmoom

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


class SetPredictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(16, 32)
        self.widen = nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)
        self.boxes = nn.Linear(32, 3 * 4)
        with torch.no_grad():
            self.widen.weight *= 300  # as after a long training

    def forward(self, features: Tensor) -> Tensor:
        return self.boxes(self.norm(self.widen(self.stem(features)))).sigmoid().view(-1, 3, 4)


def matching_loss(predicted: Tensor, targets: Tensor) -> Tensor:
    cost = torch.cdist(predicted.float(), targets, p=1)
    assert not torch.any(torch.isnan(cost))
    orders = itertools.permutations(range(3))  # three boxes need no faster matcher
    return torch.stack([cost[:, range(3), order].sum(1) for order in orders]).amin(0).mean()


def main() -> list[float]:
    torch.manual_seed(0)
    model = SetPredictor().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    make_scaler = torch.cuda.amp.GradScaler if DEVICE == 'cuda' else torch.cpu.amp.GradScaler
    guard = mmoom.Guard(model, optimizer, scaler=make_scaler(init_scale=256.0))

    def compute_loss(features: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(DEVICE, dtype=torch.float16):
            return matching_loss(model(features.to(DEVICE)), targets.to(DEVICE))

    losses = []
    for brightness in (1, 1, 2000, 1):
        loss = guard.step(compute_loss, torch.randn(8, 16) * brightness, torch.rand(8, 3, 4))
        losses.append(float(loss))
        print(f'loss {loss:.3f}, skipped: {guard.skipped}')
    return losses


if __name__ == '__main__':
    main()
