"""From a profile, choose a list of exact plans, each needing less memory than the one before."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Iterator, NamedTuple

from mmoom.oom.plan import Blocks
from mmoom.oom.profile import Call, Storages

# Each plan is estimated to need at most this share of the one before.
_STEP = 0.88
_BLOCK_SIZES = [0.7**power for power in range(1, 15)]  # as shares of the stock peak
_PREFIXES = 8
# Time is estimated by the bytes recomputed. Each run of a block also takes Python a while.
_COST_OF_A_RUN = 0.004  # as a share of the stock peak


@dataclass
class Unfit:
    """Blocks that turned out not to be exact when recomputed, or when chunked."""

    to_recompute: set[str] = field(default_factory=set)
    to_chunk: set[str] = field(default_factory=set)


class _Option(NamedTuple):
    blocks: Blocks
    peak: float
    cost: float

    @property
    def chunked(self) -> bool:
        return any(chunks > 1 for chunks in self.blocks.values())


def choose_exact_plans(root: Call, batch_size: int, unfit: Unfit) -> list[Blocks]:
    """Unchunked plans come first: they are exact to the bit, and the others to rounding."""
    stock = estimate_peak(root, {})
    options = list(_options(root, stock, batch_size, unfit))
    plans: list[Blocks] = []
    reached = stock
    for pool in ([option for option in options if not option.chunked], options):
        floor = min((option.peak for option in pool), default=reached)
        while floor < reached * 0.97:
            target = max(reached * _STEP, floor)
            best = min((o for o in pool if o.peak <= target), key=lambda o: (o.cost, o.peak))
            plans.append(best.blocks)
            reached = best.peak
    return plans


def estimate_peak(root: Call, blocks: Blocks) -> float:
    """When backward reaches a call, it still holds all that forward saved up to that call's end."""
    # The batch outlives every plan.
    held = {key: size for call in root.children for key, size in call.inputs.items()}
    batch, total, peak = set(held), sum(held.values()), 0.0
    pending: list[Call | Storages] = [root]
    while pending:
        step = pending.pop()
        if isinstance(step, Call) and step.name not in blocks and step.children:
            pending.extend(reversed(step.steps))
            continue
        transient = 0.0
        if not isinstance(step, Call):
            kept = step
        elif step.name in blocks:
            kept = step.inputs
            chunks = blocks[step.name]
            # Chunks' results, and their inputs' gradients, exist twice while they are joined.
            inputs = sum(size for key, size in kept.items() if key not in batch)
            edges = 2 * max(sum(step.outputs.values()), inputs) if chunks > 1 else 0
            transient = (step.interior + step.working) / chunks + edges
        else:
            kept, transient = step.saved, step.working
        total += sum(size for key, size in kept.items() if key not in held)
        held.update(kept)
        peak = max(peak, total + transient)
    return peak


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
                yield _Option(blocks, estimate_peak(root, blocks), cost)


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
