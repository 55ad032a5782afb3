"""One row for each type of event. The log, the report and `mmoom explain` all go by it.

A code is an event's `kind/action`, or `kind/action/cause` where the cause has a row of its own.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, Callable, Mapping, NamedTuple

Event = Mapping[str, Any]


class Weights(Enum):
    """How the weights compare with those of a run without the fault."""

    SAME = auto()
    ROUNDED = auto()
    WITHOUT_THE_BATCH = auto()
    PERHAPS_CHANGED = auto()
    CHANGED = auto()


class EventType(NamedTuple):
    """label: its name in the report.
    weights: its effect in training. An event with `exact=False` has changed them in any case.
    change: why the weights differ, if they do.
    advice: what to do next. In a text, {message} stands for the event's message. A function also
        finds `config` in the event, which is False for a Guard.
    topic: on one topic, later advice replaces earlier. By default each row is a topic.
    """

    code: str
    label: str
    weights: Weights = Weights.SAME
    change: str = 'a rescue was not exact'
    advice: str | Callable[[Event], str] = ''
    topic: str = ''


def _on_the_rate(event: Event) -> str:
    if not (event.get('halvings') and event.get('lr_scale')):
        return ''
    scale = f'{event["lr_scale"]:.3g}'
    fix = f"set `lr_scale={scale}` in the config's DivergenceHook or GuardHook entry"
    fix = fix if event['config'] else f'multiply it by {scale}'
    return f'The learning rate had to be lowered. For a new run, {fix}.'


def _on_spikes(event: Event) -> str:
    if not event['config']:
        return 'To skip spikes, give Guard or GuardCallback `divergence=True`.'
    return "To skip spikes, add to custom_hooks: dict(type='mmoom.DivergenceHook')"


def _on_the_sample(event: Event) -> str:
    return f'Repair or remove {event.get("sample", "the sample")}, which kills a loader worker.'


def _on_the_holder(event: Event) -> str:
    is_a_graph = event.get('cause') == 'graph'
    fix = 'Store `.detach()` or `.item()` in' if is_a_graph else 'Clear or bound'
    return f'{fix} `{event["holder"]}`, which keeps growing.' if event.get('holder') else ''


def _on_splits(event: Event) -> str:
    if not event['config']:
        return 'Batches did not fit, and were split. Use a smaller batch to spare the retries.'
    if event['phase'] == 'train':
        return (
            'Batches did not fit, and were split. `mmoom fit CONFIG` gives the largest batch that '
            'trains exactly, and the lines to paste.'
        )
    option = f'{event["phase"]}_dataloader.batch_size=1'
    return f'Evaluation batches did not fit. To spare the retries, add --cfg-options {option}'


_CHANGED = Weights.CHANGED
_NEW_RANDOM_NUMBERS = 'random numbers were drawn anew after a skip'
_SKIPPED_FOR_A_SAMPLE = 'batches with a bad sample were skipped'
_NON_FINITE_STOP = 'non-finite: stopped the run'

LEAKS = (
    EventType('leak/stop', 'leak: stopped the run', advice=_on_the_holder, topic='holder'),
    EventType('leak/report', 'leak found', advice=_on_the_holder, topic='holder'),
    EventType(
        'leak/report/garbage',
        'leak found',
        advice='Break the reference cycles that keep tensors alive.',
    ),
    EventType(
        'leak/report/workers',
        'leak found',
        advice="Look for a cache in the dataset or a transform: the loader's workers grow.",
    ),
    EventType(
        'leak/report/copies',
        'leak found',
        advice="Set serialize_data=True in the dataset: the loader's workers copy its records.",
    ),
    EventType(
        'leak/report/unknown',
        'leak found',
        advice='Look for a leak in native code or a local variable: memory grows.',
    ),
)
# Advice is given in this order, so the most urgent rows come first.
TYPES = (
    EventType('checkpoint/keep', 'validation failed: kept a checkpoint', advice='{message}'),
    EventType('exclude/write', 'listed the faulty files', advice='{message}'),
    EventType('exclude/unmatched', 'exclude list: lines match no sample', advice='{message}'),
    EventType('exclude/apply', 'exclude list: left samples out'),
    EventType('exclude/stop', "exclude list: can't be used"),
    EventType('checkpoint/retry', 'checkpoint: ran out of memory, and retried'),
    EventType('data/warn/layout', 'warning about the data', advice='{message}'),
    EventType('data/warn/no_targets', 'warning about the data', advice='{message}'),
    EventType('data/warn', 'warning about the data', advice='{message}'),
    EventType(
        'data/retry',
        'a batch of one: used running statistics',
        _CHANGED,
        'BatchNorm used its running statistics for a lone sample',
        advice='{message}',
    ),
    EventType(
        'data/leave_out',
        'bad data: left samples out',
        _CHANGED,
        'bad samples were left out of their batches',
    ),
    EventType('data/skip', 'bad data: skipped', _CHANGED, _SKIPPED_FOR_A_SAMPLE),
    EventType('data/skip/lone_sample', 'a batch of one: skipped', _CHANGED, _SKIPPED_FOR_A_SAMPLE),
    EventType('data/stop', 'data: stopped the run'),
    EventType(
        'non_finite/predictions',
        'non-finite outputs in evaluation',
        advice='Check the evaluation: {message}',
    ),
    EventType(
        'non_finite/skip', 'non-finite: skipped', Weights.WITHOUT_THE_BATCH, _NEW_RANDOM_NUMBERS
    ),
    EventType(
        'non_finite/retry_fp32',
        'non-finite: retried in fp32',
        _CHANGED,
        'steps were run again in fp32',
    ),
    EventType('non_finite/overflow', 'fp16 overflow: left to GradScaler'),
    EventType('non_finite/summary', 'non-finite: summary'),
    EventType('non_finite/stop', _NON_FINITE_STOP),
    EventType('non_finite/stop/data', _NON_FINITE_STOP),
    EventType('non_finite/stop/divergence', _NON_FINITE_STOP),
    EventType('non_finite/stop/overflow', _NON_FINITE_STOP),
    EventType('non_finite/stop/loaded_weights', _NON_FINITE_STOP),
    EventType('non_finite/stop/updated_weights', _NON_FINITE_STOP),
    EventType(
        'divergence/rewind',
        'diverged: rewound',
        _CHANGED,
        'the run was rewound',
        _on_the_rate,
        topic='rate',
    ),
    EventType(
        'divergence/scale',
        'learning rate: scaled',
        _CHANGED,
        'the learning rate was scaled',
        _on_the_rate,
        topic='rate',
    ),
    EventType(
        'divergence/trained',
        'spike: trained on',
        _CHANGED,
        'it trained on a spike',
        _on_spikes,
    ),
    EventType('divergence/skip', 'spike: skipped', Weights.WITHOUT_THE_BATCH, _NEW_RANDOM_NUMBERS),
    EventType('divergence/warn', 'divergence: warning'),
    EventType('divergence/stop', 'divergence: stopped the run'),
    *LEAKS,
    EventType('leak/report/results', 'results pile up', advice=_on_the_holder, topic='holder'),
    EventType(
        'leak/report/fragmentation',
        'fragmentation grows',
        advice='Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, against fragmentation.',
    ),
    EventType(
        'leak/report/neighbour',
        'outside memory grows',
        advice='Look for another process on the GPU with nvidia-smi.',
    ),
    EventType('leak/report/peak', "a step's peak grows"),
    EventType('leak/report/shortage', 'memory runs short'),
    EventType('leak/checkpoint', 'saved a rescue checkpoint'),
    EventType('leak/restart', 'leak: restarted the process'),
    EventType('resume/exact', 'resumed exactly'),
    EventType(
        'resume/inexact',
        'resumed, with differences',
        Weights.PERHAPS_CHANGED,
        'a resume lacked some state',
    ),
    EventType('resume/start_over', 'restarted from the beginning'),
    EventType('resume/stop', 'no checkpoint to resume from'),
    EventType('checkpoint/fall_back', 'damaged checkpoint: used an earlier one'),
    EventType('signal/stop', 'signal: stopped the run'),
    EventType('process/died', 'the process before died'),
    EventType(
        'process/leave_out',
        'deadly batch: left out',
        _CHANGED,
        'a batch that killed the process was left out',
        'Repair or remove the sample that kills the process: {message}',
    ),
    EventType('worker/replace', 'dead worker: replaced', change='new workers lacked some state'),
    EventType(
        'worker/leave_out',
        'deadly sample: left out',
        _CHANGED,
        'samples that killed a worker were left out',
        _on_the_sample,
    ),
    EventType('worker/stop', 'dead workers: stopped the run'),
    EventType('hang/report', 'waited far longer than usual'),
    EventType('oom/collect', 'out of memory: retried'),
    EventType('oom/recompute', 'out of memory: recomputed'),
    EventType('oom/offload', 'out of memory: offloaded'),
    EventType('oom/cpu', 'out of memory: ran on the CPU', Weights.ROUNDED),
    EventType(
        'oom/split', 'out of memory: split the batch', _CHANGED, 'batches were split', _on_splits
    ),
    EventType(
        'oom/skip', 'out of memory: skipped', _CHANGED, 'samples that did not fit were left out'
    ),
    EventType('oom/spill', 'out of memory: spilled to host memory'),
    EventType('oom/relax', 'went back to a lighter plan'),
    EventType('oom/summary', 'out of memory: summary'),
    EventType('oom/stop', 'out of memory: stopped the run'),
    EventType('headroom/advise', 'advice on batch size'),
    EventType(
        'rollback/incomplete',
        'rollback: left something changed',
        _CHANGED,
        'a failed step was not rolled back whole',
    ),
)
_BY_CODE = {row.code: row for row in TYPES}


def type_of(event: Event) -> EventType:
    """An event with no row, such as one from a later release, is named by its kind and action."""
    kind, action = event['kind'], event['action']
    code = f'{kind}/{action}'
    row = _BY_CODE.get(f'{code}/{event.get("cause")}') or _BY_CODE.get(code)
    return row or EventType(code, f'{kind}: {"stopped the run" if action == "stop" else action}')


def label_of(code: str) -> str:
    return _BY_CODE[code].label if code in _BY_CODE else code


def with_code(message: str, event: Event) -> str:
    """As the log shows it, with the code at the end of its first line."""
    first, newline, rest = message.partition('\n')
    return f'{first} [{type_of(event).code}]{newline}{rest}'
