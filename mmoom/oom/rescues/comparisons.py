"""Does the loss compare a batch's samples with each other? A split would then change the objective.

Parts and whole also differ for an ordinary loss, through its normalisers and random draws. So it
takes more: values of different samples meet, or no single sample comes near a term.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any, Callable, ContextManager, Sequence

from torch import nn

from mmoom.batch.base import Part
from mmoom.oom.rescues.data_flow import DataFlow
from mmoom.step.recipe import Recipe, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.models import eager_modules
from mmoom.utils.patching import entered, patched
from mmoom.utils.torch_private import BatchNorm

_MOST_ALONE = 32
_FOLLOWED = 8  # a miner needs several samples to find any pair
_ROUNDING = 1e-5


def compares_samples(step: Transaction, recipe: Recipe, rows: Sequence[int]) -> bool:
    """All ranks call it together. Each has as many `rows` to try, and at least two."""
    peers, rows = step.context.peers, list(rows[:_MOST_ALONE])

    def terms(samples: Sequence[int], watch: Callable[[], ContextManager[Any]] = ExitStack) -> Any:
        part = Part(samples, context=lambda: entered([without_noise(step.context.model), watch()]))
        outcome = step.attempt(recipe.without_gradients([part]))
        return {**outcome.terms, '': outcome.loss} if outcome.status is Status.HEALTHY else None

    while (together := terms(rows)) is None and len(rows) > 2:
        rows = rows[: max(2, len(rows) // 2)]
    if together is None:
        return False
    alone = [terms([row]) for row in rows]
    columns = {name: [one[name] for one in alone if one and name in one] for name in together}
    columns = {name: ones for name, ones in columns.items() if len(ones) == len(rows)}
    if peers.highest(any(_is_beyond(together[name], ones) for name, ones in columns.items()))[0]:
        return True
    if not peers.highest('' not in columns or not _adds_up(together[''], columns['']))[0]:
        return False
    once, twice = (DataFlow(step.context.state.all_parameters()) for _ in range(2))
    some = rows[: _FOLLOWED if len(rows) >= 2 * _FOLLOWED else 2]
    have_run = [terms(some, once.followed), terms(2 * some, twice.followed)]
    return bool(peers.highest(all(have_run) and twice.mixes_samples(once))[0])


def stop_message(iteration: int, suggests_fit: bool) -> str:
    advice = ': `mmoom fit CONFIG` gives the largest that fits' if suggests_fit else ''
    return (
        f'Training stopped at iteration {iteration}: memory ran out, and no exact plan fits. The '
        "batch can't be split, since the loss compares its samples with each other, as a "
        'contrastive loss does. Its parts would train another objective. Free some memory, or '
        f'lower the batch size{advice}.'
    )


def _is_beyond(together: float, alone: Sequence[float]) -> bool:
    """A mean or a sum is at least its least part, and is 0 if they all are."""
    if not math.isfinite(together) or not together:
        return False
    known = [value for value in alone if math.isfinite(value)]
    return not any(known) or 0 < together < min(known) / 2


def _adds_up(together: float, alone: Sequence[float]) -> bool:
    total = sum(alone)
    return any(
        math.isclose(together, one, rel_tol=_ROUNDING) for one in (total, total / len(alone))
    )


def without_noise(model: nn.Module) -> ContextManager[None]:
    """Some trainers call `train` in every step, so that is held off too."""
    return entered(
        patch
        for one in eager_modules(model).values()
        if isinstance(one, BatchNorm) or type(one).__name__.startswith('Drop')
        for patch in (patched(one, 'training', False), patched(one, 'train', lambda *_, it=one: it))
    )
