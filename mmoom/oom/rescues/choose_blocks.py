"""From a profile, choose a list of exact plans, each needing less memory than the one before."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Iterator, NamedTuple, Sequence

from mmoom.oom.estimate import estimate
from mmoom.oom.plan import Blocks, Plan
from mmoom.oom.profile import Call

# Each plan is estimated to need at most this share of the one before.
_STEP = 0.88
_BLOCK_SIZES = [0.7**power for power in range(1, 15)]  # as shares of the stock peak
_PREFIXES = 8
# Time is estimated by the bytes recomputed. Each run of a block also takes Python a while.
_COST_OF_A_RUN = 0.004  # as a share of the stock peak
# Over PCIe and back, a byte takes several times as long as recomputing it. This is not measured.
_COST_OF_MOVING = 8
_KEPT_SHARES = (0.75, 0.5, 0.3, 0.2, 0.12, 0.06, 0)


@dataclass
class Unfit:
    """Blocks that turned out not to be exact when recomputed, or when chunked."""

    to_recompute: set[str] = field(default_factory=set)
    to_chunk: set[str] = field(default_factory=set)


class _Option(NamedTuple):
    plan: Plan
    peak: float
    cost: float


def choose_exact_plans(
    root: Call, batch_size: int, unfit: Unfit, offload_scale: float | None = None
) -> list[Plan]:
    """Each is the fastest that saves its share. Chunks are exact only to rounding, and come last.

    `offload_scale` is the batch's size over that of the profile, or None if offloading is no use.
    """
    stock = estimate(root, {}).peak
    options = list(_options(root, stock, batch_size, unfit))
    plans: list[Plan] = []
    unchunked = [option for option in options if option.plan.is_bit_exact]
    reached = _descend(plans, unchunked, stock)
    if offload_scale is not None:
        bases = [option for option in unchunked if option.plan in plans]
        offloading = _with_offloading(root, [_Option(Plan(), stock, 0), *bases], offload_scale)
        _descend(plans, list(offloading), reached)
        # Estimates are least sure down here, and this plan needs the least if any does.
        if Plan(on_device=0) not in plans:
            plans.append(Plan(on_device=0))
    reached = _descend(plans, options, reached)
    if offload_scale is not None and not plans[-1].is_bit_exact:
        plans.append(replace(plans[-1], on_device=0))
    return plans


def _descend(plans: list[Plan], pool: Sequence[_Option], reached: float) -> float:
    """Add plans from the pool, each a step below the last. Return the peak that they reach."""
    floor = min((option.peak for option in pool), default=reached)
    while floor < reached * 0.97:
        target = max(reached * _STEP, floor)
        best = min((o for o in pool if o.peak <= target), key=lambda o: (o.cost, o.peak))
        plans.append(best.plan)
        reached = best.peak
    return reached


def _with_offloading(root: Call, bases: Sequence[_Option], scale: float) -> Iterator[_Option]:
    for base in bases:
        saved = estimate(root, base.plan.recompute).saved
        for share in _KEPT_SHARES:
            peak = estimate(root, base.plan.recompute, share * saved).peak
            plan = replace(base.plan, on_device=int(share * saved * scale))
            yield _Option(plan, peak, base.cost + _COST_OF_MOVING * (1 - share) * saved)


def heaviest_modules(root: Call) -> dict[str, int]:
    """The saved bytes of the model's main parts."""
    calls = root.children
    while any(call.name == '' for call in calls):
        calls = [inner for call in calls for inner in ([call] if call.name else call.children)]
    totals: dict[str, int] = {}
    for call in calls:
        totals[call.name] = totals.get(call.name, 0) + call.interior
    return totals


def _options(root: Call, stock: float, batch_size: int, unfit: Unfit) -> Iterator[_Option]:
    tried = set()
    for share, most_chunks in itertools.product(_BLOCK_SIZES, {1, batch_size}):
        found = list(_blocks_within(root, share * stock, most_chunks, unfit))
        # Early blocks first: backward reaches them last, when the most memory is free.
        costs = list(itertools.accumulate(call.interior for call, _ in found))
        for part in range(1, _PREFIXES + 1) if found else ():
            end = next(i for i, cost in enumerate(costs) if cost * _PREFIXES >= costs[-1] * part)
            blocks: Blocks = {}
            for call, chunks in found[: len(found) if part == _PREFIXES else end + 1]:
                blocks[call.name] = max(chunks, blocks.get(call.name, 1))
            if (key := tuple(blocks.items())) not in tried:
                tried.add(key)
                chosen = [call for call, _ in found if call.name in blocks]
                runs = sum(blocks[call.name] for call in chosen)
                cost = sum(call.interior for call in chosen) + runs * _COST_OF_A_RUN * stock
                yield _Option(Plan(blocks), estimate(root, blocks).peak, cost)


def _blocks_within(
    call: Call, size: float, most_chunks: int, unfit: Unfit
) -> Iterator[tuple[Call, int]]:
    """The outermost calls that need at most `size` to recompute, or that have nothing finer."""
    for child in call.children:
        can_chunk = child.separable and child.batched and child.name not in unfit.to_chunk
        wanted = max(1, math.ceil((child.interior + child.working) / size))
        chunks = min(1 << (wanted - 1).bit_length(), most_chunks if can_chunk else 1)
        usable = child.repeatable and child.name != '' and child.name not in unfit.to_recompute
        if not usable or chunks < wanted:
            finer = list(_blocks_within(child, size, most_chunks, unfit))
            if finer or not usable:
                yield from finer
                continue
        if _frees_memory(child) or (chunks > 1 and child.children):
            yield child, chunks


def _frees_memory(call: Call) -> bool:
    """Recomputing keeps the inputs, and the next module usually saves the outputs anyway."""
    edges = {**call.inputs, **call.outputs}
    freed = sum(size for key, size in call.saved.items() if key not in edges)
    return freed > sum(size for key, size in call.inputs.items() if key not in call.saved)
