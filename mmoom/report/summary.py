"""A run in a few sentences. The terminal and the page share them."""

from __future__ import annotations

from collections import Counter
from typing import Iterable

from mmoom.report.runs import Incident, Leak, Plan, Run
from mmoom.units import format_bytes

_FILES_NAMED = 5


def counted(number: int, noun: str) -> str:
    return f'{number:,} {noun}{"" if number == 1 else "s"}'


def listed_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f'{ordered[0]} to {ordered[-1]}'
    return ', '.join(map(str, ordered))


def extent(run: Run) -> str:
    reached = f'recorded up to iteration {run.last_iteration:,}'
    return f'{counted(len(run.ranks), "rank")}, {reached if run.last_iteration else "evaluation"}'


def tally(run: Run) -> dict[str, int]:
    """Steps by what happened in them. A step counts once, however many ranks wrote it down."""
    steps = {(item.step, item.label): None for item in run.incidents if not item.is_remark}
    return Counter(label for _, label in steps)


def stop_of(run: Run) -> Incident | None:
    return next((item for item in run.incidents if item.action == 'stop'), None)


def describe_growth(gauge: str, rank: int, leak: Leak) -> str:
    rate = '' if leak.rate is None else f' by {format_bytes(leak.rate)} an iteration'
    end = f', and runs out near iteration {leak.runs_out_at:,}' if leak.runs_out_at else ''
    return f'{gauge} on rank {rank} grows{rate}{end}'


def describe_plan(plan: Plan) -> str:
    steps = [f'recompute {counted(len(plan.recompute), "block")}'] if plan.recompute else []
    steps += [f'split the batch in {plan.parts}'] if plan.parts > 1 else []
    return ' and '.join(steps) or 'the plain step'


def describe_exactness(plan: Plan) -> str:
    return {True: 'exact', False: 'approximate', None: 'exactness not recorded'}[plan.exact]


def summarize(run: Run) -> str:
    lines = [f'{count:,} x {label}' for label, count in tally(run).items()]
    lines = lines or ['No faults.']
    for (gauge, rank), leak in run.leaks.items():
        holder = leak.holder or 'not found'
        lines.append(f'Leak: {describe_growth(gauge, rank, leak)}. Holder: {holder}')
    for plan, steps in run.plans.items():
        lines.append(f'Plan: {describe_plan(plan)} ({describe_exactness(plan)}), {min(steps)}')
    flawed = [sample for sample in run.suspects if sample.flaws]
    lines += [f'Sample: {item.file}: {" ".join(item.flaws)}' for item in flawed[:_FILES_NAMED]]
    if len(flawed) > _FILES_NAMED:
        lines.append(f'... and {counted(len(flawed) - _FILES_NAMED, "more flawed sample")}')
    if stop := stop_of(run):
        lines.append(f'Stopped at {stop.step}: {stop.message}')
    return '\n  '.join(map(_printable, [f'Run {run.name}: {extent(run)}', *lines]))


def _printable(line: str) -> str:
    """An escape code in a file name would otherwise drive the terminal."""
    return ''.join(letter if letter.isprintable() else ' ' for letter in line)
