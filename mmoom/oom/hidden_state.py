"""Notice the counters and histories that a rollback leaves changed."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import Iterator

from torch import nn

from mmoom.journal import Journal
from mmoom.step.samples import listed


@contextmanager
def warning_of_counts(model: nn.Module, journal: Journal) -> Iterator[None]:
    """Surround a pass that is rolled back. Only the user knows if training depends on them."""
    before = _counts(model)
    yield
    risen = [f'`{name}`' for name, n in _counts(model).items() if n > before.get(name, n)]
    if risen:
        journal.say(
            f"a forward pass adds to {listed(risen)}, which a retry can't undo. If training "
            'depends on that, no rescue gives the same weights: keep it in a buffer.',
            logging.WARNING,
        )


def _counts(model: nn.Module) -> dict[str, int]:
    return {
        f'{prefix}.{name}'.lstrip('.'): len(value) if type(value) is list else value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in (int, list)
    }
