"""What became of the demo's two runs, read from their logs and events."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any, Iterator, NamedTuple

_ERROR_LINE = re.compile(r'^[\w.]*(?:Error|Exception|Stopped)\b.*', re.MULTILINE)


class Result(NamedTuple):
    console: Path
    status: int
    scalars: list[dict[str, Any]]
    events: list[dict[str, Any]]


def read_result(console: Path, status: int) -> Result:
    def records(pattern: str) -> list[dict[str, Any]]:
        texts = (path.read_text(encoding='utf-8') for path in sorted(console.parent.glob(pattern)))
        # What follows the last line break is nothing, or a killed run's half line.
        return [json.loads(line) for text in texts for line in text.split('\n')[:-1]]

    return Result(console, status, records('*/vis_data/scalars.json'), records('*/mmoom/*.jsonl'))


def compare(stock: Result, guarded: Result) -> str:
    lines = []
    for title, result in (('Without the hooks', stock), ('With the hooks', guarded)):
        facts = [*_rescues(result.events), *_progress(result.scalars), _ending(result)]
        lines += [title, *(f'  {label:<11} {fact}' for label, fact in facts)]
    return '\n'.join(lines)


def _rescues(events: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    skips = [e for e in events if (e['kind'], e['action']) == ('non_finite', 'skip')]
    if skips:
        files = {Path(s['file']).name for e in skips for s in e['samples'] if s['flaws']}
        blamed = ', '.join(sorted(files)) or 'no sample'
        yield 'NaN', f'{len(skips)} batches skipped; at fault: {blamed}'
    for event in events:
        if (event['kind'], event['action']) == ('divergence', 'skip'):
            files = {Path(s['file']).name for s in event['samples'] if s['flaws']}
            blamed = ', '.join(sorted(files)) or 'no sample'
            yield 'Spike', f'iteration {event["iter"]} skipped; at fault: {blamed}'
    for event in events:
        if event['kind'] == 'oom' and 'plan' in event and event['action'] != 'relax':
            kind = 'exact' if event['exact'] else 'approximate'
            yield 'Memory', f'ran out at iteration {event["iter"]}; {event["action"]} ({kind})'
    leaks = {e['holder']: e for e in events if (e['kind'], e['action']) == ('leak', 'report')}
    for holder, event in leaks.items():  # each process finds it again
        rate = f'{event["rate"] / 1024:.0f} KiB an iteration'
        yield 'Leak', f'{holder or "an unknown holder"} grows by {rate}'
    stops, resumes = ([e for e in events if e['kind'] == kind] for kind in ('signal', 'resume'))
    for stop, resume in zip(stops, resumes):
        yield (
            'Killed',
            f'{stop["signal"]} in iteration {stop["iter"]}; resumed ({resume["action"]})',
        )


def _progress(scalars: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    losses = [row for row in scalars if 'loss' in row]
    spoiled = [row['step'] for row in losses if not math.isfinite(row['loss'])]
    if spoiled:
        share = f'{len(spoiled)} of {len(losses)} log lines'
        yield 'Loss', f'not finite in {share}, first at iteration {spoiled[0]}'
    elif losses:
        yield (
            'Loss',
            f'{losses[0]["loss"]:.2f} in the first log line, {losses[-1]["loss"]:.2f} in the last',
        )
    scores = [row for row in scalars if 'pascal_voc/mAP' in row]
    if scores:
        yield (
            'Validation',
            f'mAP {scores[-1]["pascal_voc/mAP"]:.3f} after epoch {scores[-1]["step"]}',
        )


def _ending(result: Result) -> tuple[str, str]:
    reached = max((row['step'] for row in result.scalars if 'loss' in row), default=0)
    if result.status == 0:
        return 'Finished', f'all {reached} iterations'
    errors = _ERROR_LINE.findall(result.console.read_text(encoding='utf-8', errors='replace'))
    cause = errors[-1] if errors else f'exit status {result.status}'
    return 'Crashed', f'after iteration {reached}: {cause}\n{"":14}See {result.console}'
