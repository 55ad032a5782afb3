"""What to do next, and what a run's weights are worth. The log and the report both use it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping

_MOST_NAMED = 5
_MOST_KEPT = 1000
_MANY_RETRIES = 10
_FIT = '`mmoom fit CONFIG` gives the largest batch that trains exactly, and the lines to paste.'
# Why the weights differ from those of a run without faults, by kind and action.
_CHANGES = {
    ('oom', 'split'): 'batches were split',
    ('oom', 'skip'): 'samples that did not fit were left out',
    ('data', 'leave_out'): 'bad samples were left out of their batches',
    ('data', 'skip'): 'batches with a bad sample were skipped',
    ('data', 'retry'): 'BatchNorm used its running statistics for a lone sample',
    ('non_finite', 'retry_fp32'): 'steps were run again in fp32',
    ('non_finite', 'skip'): 'random numbers were drawn anew after a skip',
    ('divergence', 'skip'): 'random numbers were drawn anew after a skip',
    ('divergence', 'trained'): 'it trained on a spike',
    ('divergence', 'scale'): 'the learning rate was scaled',
    ('divergence', 'rewind'): 'the run was rewound',
    ('rollback', 'incomplete'): 'a failed step was not rolled back whole',
}
_GROWTH = {
    'fragmentation': 'Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, against fragmentation.',
    'neighbour': 'Look for another process on the GPU with nvidia-smi.',
    'workers': "Look for a cache in the dataset or a transform: the loader's workers grow.",
    'unknown': 'Look for a leak in native code or a local variable: memory grows.',
    'garbage': 'Break the reference cycles that keep tensors alive.',
}


@dataclass
class Advice:
    """Gathers a run's events, of any ranks. Most are on every rank, so it keeps them by step."""

    stop: str = ''
    files: dict[str, str] = field(default_factory=dict)
    spike_files: dict[str, int] = field(default_factory=dict)  # and the iteration that named each
    steps: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    fixes: dict[str, str] = field(default_factory=dict)
    changes: dict[str, None] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    first_iteration: int | None = None
    has_checked_values: bool = False
    has_stopped: bool = False

    def add(self, event: Mapping[str, Any]) -> None:
        kind, action, at = event['kind'], event['action'], event['iter']
        if kind == 'run':
            self.has_stopped |= event.get('how') == 'crashed'
            return
        if event['phase'] == 'train' and self.first_iteration is None and kind != 'checkpoint':
            self.first_iteration = at
        self.has_checked_values |= kind in ('loss', 'non_finite')
        if action == 'sample':
            return
        if action == 'stop':
            self.stop, self.has_stopped = self.stop or event.get('message', ''), True
        if kind == 'time':
            self.seconds = self.seconds or dict(event.get('seconds', {}))
        is_too_large = kind == 'oom' and action in ('skip', 'stop')
        for sample in event.get('samples', ()):
            flaws = sample.get('flaws') or ["doesn't fit in memory"] * is_too_large
            file = sample.get('file')
            if flaws and file and file not in self.files and len(self.files) < _MOST_KEPT:
                self.files[file] = ' and '.join(flaws)
                self.spike_files.update({file: at} if kind == 'divergence' else {})
        # Those spikes came from weights that had diverged, and not from their samples.
        for file, named_at in list(self.spike_files.items()) if action == 'rewind' else ():
            if event.get('since', at) <= named_at <= at:
                del self.files[file], self.spike_files[file]
        self.fixes.update(_fixes_for(event))
        if event['phase'] == 'train':
            self._note_change(event)

    def merge(self, other: Advice) -> None:
        self.stop, self.seconds = self.stop or other.stop, self.seconds or other.seconds
        self.files.update(other.files)
        self.fixes.update(other.fixes)
        self.changes.update(other.changes)
        for name, steps in other.steps.items():
            self.steps[name] |= steps

    def next_steps(self) -> list[str]:
        """The most important comes first."""
        steps = [f'The run stopped. {self.stop}'] if self.stop else []
        if self.files:
            named = [f'{file} ({flaw})' for file, flaw in list(self.files.items())[:_MOST_NAMED]]
            more = f'; and {len(self.files) - _MOST_NAMED:,} more' * (len(self.files) > _MOST_NAMED)
            steps.append(
                f'Fix or remove these samples: {"; ".join(named)}{more}. '
                '`mmoom check CONFIG` looks for others.'
            )
        steps += [self.fixes[topic] for topic in sorted(self.fixes)][: 2 * _MOST_NAMED]
        if len(self.steps.get('fp32', ())) >= _MANY_RETRIES:
            steps.append(
                'Many steps overflowed in half precision. On a GPU that has bfloat16, add '
                '--cfg-options optim_wrapper.dtype=bfloat16'
            )
        return steps

    def on_time(self) -> str | None:
        if not (total := self.seconds.get('total')):
            return None
        lost, slower = self.seconds.get('lost') or 0, self.seconds.get('slowdown')
        text = (
            f'Faults and their rescues took {lost:,.1f} s, or {lost / total:.1%} of training time.'
        )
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
            return f'{weights} differ from those of a run without faults: {reasons}.'
        if self.has_stopped:  # perhaps because the weights were spoiled
            return f'Up to the stop, mmoom changed no update{f", but for {skipped}" * bool(count)}.'
        if count:
            return f'{weights} are those of a run that never saw its {skipped}{rounding}.'
        unchanged = f'{weights} are those of a run without faults{rounding}: '
        unchecked = ' Without NaNSkipHook, nothing looked for NaN.' * (not self.has_checked_values)
        return f'{unchanged}mmoom changed no update.{unchecked}'

    def lines(self) -> Iterator[str]:
        yield from (f'{number}. {step}' for number, step in enumerate(self.next_steps(), 1))
        yield from filter(None, (self.on_time(), self.on_weights()))

    def _note_change(self, event: Mapping[str, Any]) -> None:
        kind, action, at = event['kind'], event['action'], event['iter']
        if action == 'skip' and kind in ('non_finite', 'divergence'):
            self.steps['skipped'].add(at)
        if action == 'retry_fp32':
            self.steps['fp32'].add(at)
        chunks = dict(event.get('plan', {}).get('recompute', ())).values()
        if any(count > 1 for count in chunks) or (kind, action) == ('oom', 'cpu'):
            self.steps['rounding'].add(at)
        is_change = event.get('exact') is False or action in ('retry_fp32', 'leave_out', 'trained')
        if is_change:
            self.changes[_CHANGES.get((kind, action), 'a rescue was not exact')] = None


def _fixes_for(event: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each one's topic starts with its rank in importance. A later fix replaces an earlier."""
    kind, action, message = event['kind'], event['action'], event.get('message', '')
    if kind == 'checkpoint' and action == 'keep':
        yield '0 resume', message
    if kind == 'data' and action in ('warn', 'retry'):
        yield f'1 {event.get("cause", action)}', message
    if kind == 'non_finite' and action == 'predictions':
        yield '2 predictions', f'Check the evaluation: {message}'
    if kind == 'divergence' and action == 'trained':
        yield '3 spike', "To skip spikes, put in custom_hooks: dict(type='mmoom.DivergenceHook')"
    if kind == 'divergence' and event.get('halvings') and event.get('lr_scale'):
        line = f"dict(type='mmoom.DivergenceHook', lr_scale={event['lr_scale']:.3g})"
        yield (
            '3 rate',
            f'The learning rate had to be lowered. For a new run, put in custom_hooks: {line}',
        )
    if kind == 'leak' and event.get('holder') and event.get('cause') != 'shortage':
        fix = (
            'Store `.detach()` or `.item()` in'
            if event.get('cause') == 'graph'
            else 'Clear or bound'
        )
        yield f'4 {event["holder"]}', f'{fix} `{event["holder"]}`, which keeps growing.'
    elif kind == 'leak' and event.get('cause') in _GROWTH:
        yield f'5 {event["cause"]}', _GROWTH[event['cause']]
    if kind == 'oom' and action == 'split' and event['phase'] == 'train':
        yield '6 split', f'Batches did not fit, and were split. {_FIT}'
    elif kind == 'oom' and action == 'split':
        option = f'{event["phase"]}_dataloader.batch_size=1'
        yield (
            f'7 {option}',
            f'Evaluation batches did not fit. To spare the retries, add --cfg-options {option}',
        )
