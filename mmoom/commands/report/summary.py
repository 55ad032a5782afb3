"""Short descriptions of a run, used in the terminal and on the HTML page."""

from __future__ import annotations

from collections import Counter
from typing import Iterable

from mmoom.commands.report.runs import Leak, Plan, Restart, Run
from mmoom.events.types import label_of
from mmoom.utils.text import counted
from mmoom.utils.units import format_bytes

_MAX_LISTED = 5


def listed_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f'{ordered[0]} to {ordered[-1]}'
    return ', '.join(map(str, ordered))


def extent(run: Run) -> str:
    if not run.ranks:
        return 'no readable events'
    reached = f'recorded up to iteration {run.last_iteration:,}'
    restarts = [counted(len(run.restarts), 'restart')] if run.restarts else []
    what = reached if 'train' in run.phases else 'evaluation'
    return ', '.join([counted(len(run.ranks), 'rank'), *restarts, what])


def no_faults(run: Run) -> str:
    """What to say of an empty tally. A line that was left out may have been a fault."""
    if run.left_out:
        return 'No fault among the readable events'
    return 'No faults' if run.ending.how == 'finished' else 'mmoom recorded no rescue'


def tally(run: Run) -> dict[str, int]:
    """Count the steps for each event label. A step counts once, even if many ranks recorded it."""
    steps = {(one.step, one.process, one.label): None for one in run.timeline if not one.is_remark}
    counts = Counter(label for *_, label in steps)
    return counts | Counter({label_of(code): n for code, n in run.counted_steps.items()})


def verdicts(run: Run) -> list[str]:
    """On the time and the weights. A line that was left out may have been a change to training."""
    weights = run.advice.on_weights()
    if weights and run.left_out:
        weights = f'As far as the readable events show: {weights}'
    return list(filter(None, (run.advice.on_time(), weights)))


def describe_growth(leak: Leak) -> str:
    rate = f' by {format_bytes(leak.rate)} an iteration' if leak.rate else ''
    end = f', and runs out near iteration {leak.runs_out_at:,}' if leak.runs_out_at else ''
    return f'{leak.gauge} memory on rank {leak.rank} grows{rate}{end}'


def describe_resume(restart: Restart) -> str:
    count = restart.resumed_after
    return f'after iteration {count:,}' if count else 'from the beginning'


def describe_plan(plan: Plan) -> str:
    steps = [f'recompute {counted(len(plan.recompute), "block")}'] if plan.recompute else []
    steps += ['offload activations'] * plan.offloads
    steps += [f'split the batch in {plan.parts}'] if plan.parts > 1 else []
    return ' and '.join(steps) or 'the plain step'


def describe_exactness(plan: Plan) -> str:
    return {True: 'exact', False: 'approximate', None: 'exactness not recorded'}[plan.exact]


def summarize(run: Run) -> str:
    lines = [f'{count:,} x {label}' for label, count in tally(run).items()]
    lines = lines or [f'{no_faults(run)}.']
    for restart in run.restarts[-_MAX_LISTED:]:
        went_on = f'The next went on {describe_resume(restart)}.'
        lines.append(f'Process {restart.ended.name}: {restart.ending.sentence} {went_on}')
    for leak in list(run.leaks.values())[:_MAX_LISTED]:
        lines.append(f'Leak: {describe_growth(leak)}. Holder: {leak.holder or "not found"}')
    for plan, steps in run.plans.items():
        lines.append(f'Plan: {describe_plan(plan)} ({describe_exactness(plan)}), {min(steps)}')
    at_fault = [sample for sample in run.suspects if sample.faults]
    for sample in at_fault[:_MAX_LISTED]:
        lines.append(f'Sample: {sample.file}: {"; ".join(sample.faults)}')
    if more := len(at_fault[_MAX_LISTED:]) + max(0, len(run.leaks) - _MAX_LISTED):
        lines.append(f'... and {more:,} more.')
    todo = [f'{number}. {step}' for number, step in enumerate(run.advice.next_steps(), 1)]
    lines = [*['What to do:'] * bool(todo), *todo, *verdicts(run), *lines, *run.left_out]
    return '\n  '.join(
        map(printable, [f'Run {run.name}: {extent(run)}', run.ending.sentence, *lines])
    )


def printable(line: str) -> str:
    """An escape code could control the terminal, and a lone surrogate can't be drawn."""
    return ''.join(letter if letter.isprintable() else ' ' for letter in line)
