"""From a profile, choose a list of exact plans, each needing less memory than the one before."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Iterator, NamedTuple, Sequence

from mmoom.memory.link_speed import Speeds
from mmoom.oom.estimate import estimate
from mmoom.oom.plan import Blocks, Plan
from mmoom.oom.profile import Call

# Each plan is estimated to need at most this share of the one before.
_STEP = 0.88
_BLOCK_SIZES = [0.7**power for power in range(1, 15)]  # as shares of the stock peak
_PREFIXES = 8
# Time is estimated by the bytes recomputed. Each run of a block also takes Python a while.
_COST_OF_A_RUN = 0.004  # as a share of the stock peak
# Recomputing a byte is taken to last as long as this many copies of it within the device.
_COPIES_PER_RECOMPUTE = 4
_USUAL_SPEEDS = Speeds(round_trip=12.5e9, on_device=400e9)  # PCIe 4, if the link wasn't measured
_KEPT_SHARES = (0.75, 0.5, 0.3, 0.2, 0.12, 0.06)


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
    root: Call,
    batch_size: int,
    unfit: Unfit,
    offload_scale: float | None = None,
    speeds: Speeds | None = None,
) -> list[Plan]:
    """Each is the fastest that saves its share. Chunks are exact only to rounding, and come last.

    `offload_scale` is the batch's size over that of the profile, or None if offloading is no use.
    """
    stock = estimate(root, {}).peak
    options = list(_options(root, stock, batch_size, unfit))
    recomputing = _descend([option for option in options if option.plan.is_bit_exact], stock)
    reached = recomputing[-1].peak if recomputing else stock
    plans = [option.plan for option in recomputing]
    if offload_scale is not None:
        bases = [_Option(Plan(), stock, 0), *recomputing]
        offloading = list(_with_offloading(root, bases, offload_scale, speeds or _USUAL_SPEEDS))
        # A fast link beats recomputing. The last of those plans stays, for a host with no room.
        chosen = [_fastest([one, *offloading], one.peak) for one in recomputing] + recomputing[-1:]
        chosen += _descend(offloading, min([reached, *(one.peak for one in chosen)]))
        plans = []
        for option in sorted(chosen, key=lambda option: -option.peak):
            plans += [option.plan] * (option.plan not in plans)
        # Estimates are least sure down here, and this plan needs the least if any does.
        if Plan(on_device=0) not in plans:
            plans.append(Plan(on_device=0))
    plans += [option.plan for option in _descend(options, reached)]
    if offload_scale is not None and not plans[-1].is_bit_exact:
        plans.append(replace(plans[-1], on_device=0))
    return plans


def _descend(pool: Sequence[_Option], reached: float) -> list[_Option]:
    """Options from the pool, each a step below the last."""
    floor, chosen = min((option.peak for option in pool), default=reached), []
    while floor < reached * 0.97:
        chosen.append(_fastest(pool, max(reached * _STEP, floor)))
        reached = chosen[-1].peak
    return chosen


def _fastest(pool: Sequence[_Option], peak: float) -> _Option:
    return min((one for one in pool if one.peak <= peak), key=lambda one: (one.cost, one.peak))


def _with_offloading(
    root: Call, bases: Sequence[_Option], scale: float, speeds: Speeds
) -> Iterator[_Option]:
    """A copy counts in full, although kernels may hide a part of it."""
    cost_of_moving = speeds.on_device / _COPIES_PER_RECOMPUTE / speeds.round_trip
    # With room for the largest tensor, most copies overlap with kernels. With none, no copy does.
    batch = root.batch
    largest = max((size for key, size in root.saved.items() if key not in batch), default=0)
    for base in bases:
        saved = estimate(root, base.plan.recompute).saved
        for kept in (*(share * saved for share in _KEPT_SHARES), min(largest, saved), 0):
            on_device = kept and kept + root.saved_batch
            peak = estimate(root, base.plan.recompute, on_device).peak
            plan = replace(base.plan, on_device=int(on_device * scale))
            yield _Option(plan, peak, base.cost + cost_of_moving * (saved - kept))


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
