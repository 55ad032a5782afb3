"""Compare two checkpoints: `python -m demokit.weights CHECKPOINT REFERENCE`."""

from __future__ import annotations

import sys

import torch


def largest_difference(path: str, reference_path: str) -> float:
    """Over the weights and buffers, and their moving averages."""
    one, other = (
        torch.load(file, map_location='cpu', weights_only=False) for file in (path, reference_path)
    )
    differences = [
        (one[part][name].double() - expected.double()).abs().max()
        for part in ('state_dict', 'ema_state_dict')
        for name, expected in other[part].items()
    ]
    return float(torch.stack(differences).max())


if __name__ == '__main__':
    difference = largest_difference(*sys.argv[1:])
    verdict = 'identical to' if difference == 0 else f'up to {difference:.1e} away from'
    print(f"  {'Weights':<11} {verdict} the reference run's")
