"""mmoom's own stops and warnings, known by the codes of events/types.py.

They rest on measurements, so their verdict is repeated.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Sequence

from mmoom.diagnose import remedies
from mmoom.diagnose.findings import Cause, Finding
from mmoom.diagnose.places import at_place, place_of
from mmoom.diagnose.remedies import FIND_BAD_SAMPLES, LEAVE_FP16, LOWER_THE_RATE, STOP_DIVERGING
from mmoom.diagnose.signatures.base import Rank, Reader, Signature
from mmoom.diagnose.text import Site, loose, quote, squeeze
from mmoom.events.types import LEAKS

_MEMORY_ADVICE: dict[Cause, tuple[str, ...]] = {
    'batch-too-large': remedies.USE_LESS,
    'single-allocation': remedies.SHRINK_THE_TENSOR,
    'fragmentation': remedies.DEFRAGMENT,
    'other-process': remedies.FREE_THE_DEVICE,
    'process-cap': remedies.RAISE_THE_CAP,
    'host-memory': remedies.USE_LESS_RAM,
}
_HOOKS = dict(
    non_finite='NaNSkipHook',
    data='NaNSkipHook',
    divergence='DivergenceHook',
    oom='AutoBatchHook',
    leak='MemoryLeakHook',
    **dict.fromkeys(['resume', 'signal', 'process', 'worker', 'hang', 'checkpoint'], 'ResumeHook'),
)
_FIX_THE_SAMPLES = ('Fix or remove the samples that the message names.', FIND_BAD_SAMPLES)
_REPLAY = (
    '`mmoom replay FILE --config CONFIG` runs a saved step again, and finds the operation at '
    'fault. The log gives the command.'
)
_BLAMED = 'If the message blames a sample, fix or remove it.'
_AS_ASKED = 'Make the change that its message asks for.'
_WORKER_SIGNALS: dict[str, Cause] = dict(sigkill='host-memory', sigbus='shared-memory')
_MESSAGE_CHARS = 2000
_START_OF_A_MESSAGE = re.compile(f'{loose("mmoom:")}|{loose("TrainingStopped:")}')


def _own(
    codes: Sequence[str],
    cause: Cause | None,
    reason: str,
    *advice: str,
    certain: bool = True,
    read: Reader | None = None,
    rank: Rank = Rank.OWN_WARNING,
) -> Signature:
    kind, action, *_ = codes[0].split('/')
    rank = Rank.OWN_STOP if action == 'stop' else rank
    tags = (f'[{code}]' for code in codes)
    hook = 'ResumeHook' if action == 'restart' else _HOOKS[kind]
    return Signature(rank, cause, reason, advice, *tags, certain=certain, read=read, hook=hook)


def _first_line(site: Site) -> str:
    """The code ends it."""
    return ' '.join(_START_OF_A_MESSAGE.split(site.before[-_MESSAGE_CHARS:])[-1].split())


def _memory_causes(finding: Finding, site: Site) -> list[Finding]:
    """The lines after the first list its causes, as `mmoom explain` does."""
    rest = squeeze(site.after[:_MESSAGE_CHARS]).decode().split('mmoom:')[0]
    reason = f'{finding.reason} It found this cause from live figures.'
    matches = {cause: re.search(rf'{cause}(\(likely\))?:', rest) for cause in _MEMORY_ADVICE}
    found = [
        Finding(cause, reason, _MEMORY_ADVICE[cause], certain=not match[1])
        for cause, match in matches.items()
        if match
    ]
    if not found and finding.cause is None:
        finding = replace(finding, reason=f'{finding.reason} "{quote(_first_line(site), 300)}"')
    return [at_place(one, place_of(site.before)) for one in found or [finding]]


def _and_divergence(finding: Finding, site: Site) -> list[Finding]:
    reason = 'mmoom found no sample to blame, so the run has diverged.'
    return [finding, Finding('divergence', reason, STOP_DIVERGING)]


def _quoted(finding: Finding, site: Site) -> list[Finding]:
    return [replace(finding, reason=f'{finding.reason} "{quote(_first_line(site), 600)}"')]


def _worker_cause(finding: Finding, site: Site) -> list[Finding]:
    (finding,) = _quoted(finding, site)
    said = squeeze(_first_line(site)).decode()
    for name, cause in _WORKER_SIGNALS.items():
        if f'died({name})' in said:
            return [replace(finding, cause=cause, certain=False)]
    return [finding]


def _what_grows(finding: Finding, site: Site) -> list[Finding]:
    sentences = _first_line(site).split('. ')
    growth = next((sentence for sentence in sentences if 'grows' in sentence), sentences[0])
    return [replace(finding, reason=f'{finding.reason} "{quote(growth, 300)}"')]


_TOO_MANY = 'mmoom stopped the run, since too many steps were non-finite.'
_IN_THE_WEIGHTS = 'mmoom found NaN or infinity in the weights.', 'Start from an earlier checkpoint.'
_GROWTH = (
    'mmoom measured memory that grows:',
    'Clear or bound what it names. Store `.detach()` or `.item()` of a tensor, and in a metric '
    'keep counts rather than predictions.',
    'Until then, add ResumeHook: it saves and restarts the process before memory runs out.',
)
_LEAK_REPORTS = [row.code for row in LEAKS if row.code != 'leak/stop']

MEMORY_STOP = _own(
    ['oom/stop'],
    None,
    'mmoom stopped the run when memory ran out.',
    'Make the change that its message asks for, or pass the lines that follow it too.',
    certain=False,
    read=_memory_causes,
)
LEAK_WARNING = _own(
    [*_LEAK_REPORTS, 'leak/report/results', 'leak/report/shortage'],
    'leak',
    *_GROWTH,
    read=_what_grows,
)
SIGNATURES = (
    MEMORY_STOP,
    _own(['non_finite/stop'], 'non-finite', _TOO_MANY, _REPLAY, LEAVE_FP16),
    _own(
        ['non_finite/stop/divergence'],
        'non-finite',
        _TOO_MANY,
        _REPLAY,
        LEAVE_FP16,
        read=_and_divergence,
    ),
    _own(
        ['non_finite/stop/data'],
        'non-finite',
        f'{_TOO_MANY} Most of them held a flawed sample.',
        *_FIX_THE_SAMPLES,
    ),
    _own(['non_finite/stop/loaded_weights'], 'non-finite', *_IN_THE_WEIGHTS),
    _own(['non_finite/stop/updated_weights'], 'non-finite', *_IN_THE_WEIGHTS, read=_and_divergence),
    _own(
        ['non_finite/stop/overflow'],
        'non-finite',
        'mmoom stopped the run, since the gradients overflowed in fp16 at every step.',
        "Set loss_scale='dynamic', or use bfloat16 or fp32.",
    ),
    _own(
        ['divergence/stop'],
        'divergence',
        'mmoom stopped a run that diverged, and that it could not save by skips or rewinds.',
        _REPLAY,
        'Look for a fault in the loss, in the scale of the inputs or targets, or in the '
        "optimizer's eps.",
        LOWER_THE_RATE,
    ),
    _own(
        ['data/stop'],
        'not-memory',
        'mmoom stopped the run for bad files or labels.',
        *_FIX_THE_SAMPLES,
    ),
    _own(['leak/stop'], 'leak', *_GROWTH, read=_what_grows),
    LEAK_WARNING,
    _own(
        ['non_finite/skip', 'non_finite/retry_fp32'],
        'non-finite',
        'mmoom met a non-finite step, and kept it out of the weights.',
        _BLAMED,
        FIND_BAD_SAMPLES,
        _REPLAY,
    ),
    _own(
        ['non_finite/predictions'],
        'non-finite',
        "mmoom found NaN or infinity in an evaluation, so its scores can't be trusted.",
        _BLAMED,
        LEAVE_FP16,
    ),
    _own(
        ['divergence/skip', 'divergence/rewind'],
        'divergence',
        'mmoom skipped a spike, or rewound a run that diverged.',
        f'If that happens often: {LOWER_THE_RATE}',
        FIND_BAD_SAMPLES,
        _REPLAY,
    ),
    _own(
        ['data/leave_out', 'data/skip'],
        'not-memory',
        'mmoom left out a bad file or label.',
        *_FIX_THE_SAMPLES,
    ),
    _own(
        ['data/warn/no_targets'],
        'not-memory',
        'mmoom saw no target in any sample, so the model learns only background.',
        remedies.CHECK_CLASS_NAMES,
        FIND_BAD_SAMPLES,
        certain=False,
    ),
    _own(
        [
            *(f'oom/{how}' for how in ('collect', 'recompute', 'offload', 'cpu', 'split', 'skip')),
            'checkpoint/retry',
        ],
        'batch-too-large',
        'Memory ran out, and mmoom got past it.',
        'Nothing has to change. To spare the retries: `mmoom fit CONFIG`.',
        certain=False,
        read=_memory_causes,
    ),
    _own(
        ['signal/stop'],
        'not-memory',
        'A signal ended the run:',
        'Start the same command again, with --resume.',
        read=_quoted,
    ),
    _own(
        ['worker/stop', 'resume/stop'],
        'not-memory',
        'mmoom stopped the run:',
        _AS_ASKED,
        read=_worker_cause,
    ),
    _own(
        ['leak/restart'],
        'leak',
        'The process ended to free leaked memory, and no later one has trained.',
        'Start the same command again, with --resume. torchrun does that with --max_restarts.',
        rank=Rank.SPECIFIC,
    ),
    _own(
        ['hang/report'],
        'not-memory',
        'The run stood still:',
        'Look at the line or sample that it names. Of several ranks, the one that is not waiting '
        'for the others holds them up.',
        certain=False,
        read=_quoted,
        rank=Rank.WAIT,
    ),
    _own(
        ['worker/leave_out', 'process/leave_out'],
        'not-memory',
        'mmoom left out what killed a process:',
        'Repair or remove the sample at fault.',
        read=_quoted,
    ),
    _own(
        ['worker/replace', 'process/died'],
        None,
        'why a process died. The run went on:',
        'Nothing has to change. If it happens often, look for a lack of RAM with `dmesg -T`.',
        certain=False,
        read=_quoted,
        rank=Rank.SYMPTOM,
    ),
    _own(
        ['resume/inexact'],
        'not-memory',
        'The resume was not exact:',
        'Training is sound. For the same weights, change what it names before the next run.',
        read=_quoted,
        rank=Rank.SYMPTOM,
    ),
    _own(
        ['checkpoint/fall_back'],
        'not-memory',
        'mmoom found a damaged checkpoint:',
        'Nothing has to change. If it happens again, check the disk and its free space.',
        read=_quoted,
        rank=Rank.SYMPTOM,
    ),
)
