"""What to do next, and what a run's weights are worth. The log and the report both use it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Iterator

from mmoom.events.types import TYPES, Event, EventType, Weights, type_of

_MOST_NAMED = 5
_MOST_KEPT = 1000
_MANY_RETRIES = 10


@dataclass
class Advice:
    """Gathers a run's events, of any ranks. Most are on every rank, so it keeps them by step."""

    stop: str = ''
    files: dict[str, str] = field(default_factory=dict)
    spike_files: dict[str, int] = field(default_factory=dict)  # and the iteration that named each
    steps: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    fixes: dict[tuple, tuple[int, str]] = field(default_factory=dict)  # by topic: row and text
    changes: dict[str, bool] = field(default_factory=dict)  # and whether it surely is one
    seconds: dict[str, float] = field(default_factory=dict)
    first_iteration: int | None = None
    has_checked_values: bool = False
    has_stopped: bool = False
    has_config: bool = True
    is_restart: bool = False

    def add(self, event: Event, is_undone: bool = False) -> None:
        """`is_undone`: a restart went back to before it, so it did nothing to the weights."""
        kind, action, at = event['kind'], event['action'], event['iter']
        if kind == 'run':
            self.has_stopped |= event.get('how') == 'crashed'
            self.has_config &= event.get('config') is not False
            return
        self.is_restart |= bool(event.get('continues'))
        is_of_a_step = kind != 'checkpoint' and action != 'died'
        if event['phase'] == 'train' and self.first_iteration is None and is_of_a_step:
            self.first_iteration = at
        self.has_checked_values |= kind in ('loss', 'non_finite')
        if action == 'sample':
            return
        if action == 'stop':
            message = event.get('message', '')
            stop = message if kind == 'signal' or not message else f'The run stopped. {message}'
            self.stop, self.has_stopped = self.stop or stop, True
        if kind == 'time':
            self.seconds = self.seconds or dict(event.get('seconds', {}))
        row = type_of(event)
        self._note_samples(event)
        if fix := _fix_for(row, {**event, 'config': self.has_config}):
            topic = row.topic or row.code, event.get('holder', event.get('sample')), event['phase']
            self.fixes[topic] = TYPES.index(row), fix
        if event['phase'] == 'train' and not is_undone:
            self._note_change(row, event)

    def go_on(self, first_iteration: int) -> None:
        """Another process continues the run, so how the last one ended needs no advice."""
        self.stop, self.has_stopped, self.seconds = '', False, {}
        self.fixes = {key: fix for key, fix in self.fixes.items() if key[0] != 'checkpoint/keep'}
        self.first_iteration, self.is_restart = first_iteration, True

    def merge(self, other: Advice) -> None:
        self.stop, self.seconds = self.stop or other.stop, self.seconds or other.seconds
        self.files.update(other.files)
        self.fixes.update(other.fixes)
        self.changes.update(other.changes)
        for name, steps in other.steps.items():
            self.steps[name] |= steps

    def next_steps(self) -> list[str]:
        """The most important comes first."""
        steps = [self.stop] if self.stop else []
        if self.files:
            named = [f'{file} ({flaw})' for file, flaw in list(self.files.items())[:_MOST_NAMED]]
            more = f'; and {len(self.files) - _MOST_NAMED:,} more' * (len(self.files) > _MOST_NAMED)
            check = ' `mmoom check CONFIG` looks for others.' * self.has_config
            steps.append(f'Fix or remove these samples: {"; ".join(named)}{more}.{check}')
        steps += [fix for _, fix in sorted(set(self.fixes.values()))][: 2 * _MOST_NAMED]
        if len(self.steps.get('fp32', ())) >= _MANY_RETRIES:
            fix = 'add --cfg-options optim_wrapper.dtype=bfloat16' if self.has_config else 'use it.'
            steps.append(
                f'Many steps overflowed in half precision. On a GPU that has bfloat16, {fix}'
            )
        return steps

    def on_time(self) -> str | None:
        if not (total := self.seconds.get('total')):
            return None
        lost, slower = self.seconds.get('lost') or 0, self.seconds.get('slowdown')
        faults = 'Since the last restart, faults' if self.is_restart else 'Faults'
        share = f'{lost / total:.1%} of training time'
        text = f'{faults} and their rescues took {lost:,.1f} s, or {share}.'
        if slower and slower > 1:  # their batches may also be larger
            text += f' Steps with a memory plan took {slower:.2f} times as long as the others.'
        return text

    def on_weights(self) -> str | None:
        if (start := self.first_iteration) is None:
            return None
        weights = 'The weights' if start <= 1 else f'From iteration {start:,} on, the weights'
        count = len(self.steps.get('skipped', ()))
        skipped = f'{count:,} skipped batch{"es" * (count > 1)}'
        rounding = ', up to rounding' * ('rounding' in self.steps)
        if self.changes:
            reasons = ', '.join([*self.changes, *[f'and it had {skipped}'] * bool(count)])
            differ = 'differ' if count or any(self.changes.values()) else 'may differ'
            return f'{weights} {differ} from those of a run without faults: {reasons}.'
        no_change = 'mmoom changed no update' + f', but for {skipped}' * bool(count)
        if start > 1:  # nothing is known of the weights that it started from
            return f'From iteration {start:,} on, {no_change}{rounding}.'
        if self.has_stopped:  # perhaps because the weights were spoiled
            return f'Up to the stop, {no_change}.'
        if count:
            return f'{weights} are those of a run that never saw its {skipped}{rounding}.'
        unchanged = f'{weights} are those of a run without faults{rounding}: '
        unchecked = ' Without NaNSkipHook, nothing looked for NaN.' * (not self.has_checked_values)
        return f'{unchanged}mmoom changed no update.{unchecked}'

    def lines(self) -> Iterator[str]:
        yield from (f'{number}. {step}' for number, step in enumerate(self.next_steps(), 1))
        yield from filter(None, (self.on_time(), self.on_weights()))

    def _note_samples(self, event: Event) -> None:
        kind, action, at = event['kind'], event['action'], event['iter']
        is_too_large = kind == 'oom' and action in ('skip', 'stop')
        for sample in event.get('samples', ()):
            flaws = sample.get('flaws') or ["doesn't fit in memory"] * is_too_large
            file = name_of(sample, at)
            if flaws and file and file not in self.files and len(self.files) < _MOST_KEPT:
                self.files[file] = ' and '.join(flaws)
                if kind == 'divergence':
                    self.spike_files[file] = at
        if action == 'rewind':  # those spikes came from weights that had diverged
            for file, named_at in list(self.spike_files.items()):
                if event.get('since', at) <= named_at <= at:
                    del self.files[file], self.spike_files[file]

    def _note_change(self, row: EventType, event: Event) -> None:
        at = event['iter']
        if row.weights is Weights.WITHOUT_THE_BATCH:
            self.steps['skipped'].add(at)
        if row.code == 'non_finite/retry_fp32':
            self.steps['fp32'].add(at)
        chunks = dict(event.get('plan', {}).get('recompute', ())).values()
        if row.weights is Weights.ROUNDED or any(count > 1 for count in chunks):
            self.steps['rounding'].add(at)
        if row.weights is Weights.CHANGED or event.get('exact') is False:
            self.changes[row.change] = True
        elif row.weights is Weights.PERHAPS_CHANGED:
            self.changes[row.change] = False


def name_of(sample: Event, iteration: int) -> str:
    """A place in a batch names a sample only together with the iteration."""
    file = sample.get('file', '')
    return f'{file} of iteration {iteration}' if sample.get('is_named') is False else file


def _fix_for(row: EventType, event: Event) -> str:
    if callable(row.advice):
        return row.advice(event)
    return row.advice.format(message=event.get('message', ''))
