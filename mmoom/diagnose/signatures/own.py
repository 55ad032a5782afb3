"""mmoom's own stops and warnings. They rest on measurements, so their verdict is repeated."""

from __future__ import annotations

import re
from dataclasses import replace

from mmoom.diagnose import remedies
from mmoom.diagnose.findings import Cause, Finding
from mmoom.diagnose.places import at_place, place_of
from mmoom.diagnose.remedies import FIND_BAD_SAMPLES, LEAVE_FP16, LOWER_THE_RATE, STOP_DIVERGING
from mmoom.diagnose.signatures.base import Rank, signature
from mmoom.diagnose.text import Pattern, Site, loose, quote, squeeze

_MEMORY_ADVICE: dict[Cause, tuple[str, ...]] = {
    'batch-too-large': remedies.USE_LESS,
    'single-allocation': remedies.SHRINK_THE_TENSOR,
    'fragmentation': remedies.DEFRAGMENT,
    'other-process': remedies.FREE_THE_DEVICE,
    'process-cap': remedies.RAISE_THE_CAP,
    'host-memory': remedies.USE_LESS_RAM,
}
_FIX_THE_SAMPLES = ('Fix or remove the samples that the message names.', FIND_BAD_SAMPLES)
_REPLAY = (
    '`mmoom replay FILE --config CONFIG` runs a saved step again, and finds the operation at '
    'fault. The log gives the command.'
)
_MESSAGE_CHARS = 2000


def _message_at(site: Site) -> str:
    """Squeezed, and without the messages that follow it."""
    message = squeeze(site.after[:_MESSAGE_CHARS]).decode()
    return message[:10] + message[10:].split('mmoom:')[0]


def _memory_causes(finding: Finding, site: Site) -> list[Finding]:
    """The message lists its causes as `mmoom explain` does."""
    message = _message_at(site)
    reason = f'{finding.reason} It found this cause from live figures.'
    matches = {cause: re.search(rf'{cause}(\(likely\))?:', message) for cause in _MEMORY_ADVICE}
    found = [
        Finding(cause, reason, _MEMORY_ADVICE[cause], certain=not match[1])
        for cause, match in matches.items()
        if match
    ]
    place = place_of(site.before + site.after[:100])
    return [at_place(one, place) for one in found or [finding]]


def _why_non_finite(finding: Finding, site: Site) -> list[Finding]:
    message = _message_at(site)
    if 'lookslikebaddata' in message:
        reason = f'{finding.reason} Most of them held a flawed sample.'
        return [replace(finding, reason=reason, advice=_FIX_THE_SAMPLES)]
    if 'lookslikedivergence' in message or 'learningratemaybetoohigh' in message:
        reason = 'mmoom found no sample to blame, so the run has diverged.'
        return [finding, Finding('divergence', reason, STOP_DIVERGING)]
    return [finding]


def _what_grows(finding: Finding, site: Site) -> list[Finding]:
    message = _message_at(site)[:400]
    if 'itisnoleak' in message or 'notaleak' in message:
        return []
    sentences = ' '.join(site.after[:600].split()).replace('mmoom: ', '', 1).split('. ')
    growth = next((sentence for sentence in sentences if 'grows' in sentence), sentences[0])
    return [replace(finding, reason=f'{finding.reason} "{quote(growth, 300)}"')]


def _logged(words: str) -> Pattern:
    """For words that only the log's prefix shows to be ours."""
    regex = rf'mmoom:(?:(?!mmoom:).){{0,200}}?{loose(words)}'
    return Pattern(re.compile(regex, re.DOTALL), (b'mmoom:', squeeze(words)))


_GROWTH = Finding(
    'leak',
    'mmoom measured memory that grows:',
    (
        'Clear or bound what it names. Store `.detach()` or `.item()` of a tensor, and in a '
        'metric keep counts rather than predictions.',
    ),
    certain=True,
)
MEMORY_STOP = signature(
    Rank.OWN_STOP,
    Finding(
        None,
        'mmoom stopped the run when memory ran out.',
        ('Pass the whole message, with the lines that follow it.',),
    ),
    'Training stopped at iteration ... memory ran out',
    "doesn't fit in memory even alone:",
    "Memory ran out in the optimizer's step or after it",
    read=_memory_causes,
    hook='AutoBatchHook',
)
LEAK_WARNING = signature(
    Rank.OWN_WARNING,
    _GROWTH,
    _logged('grows by'),
    read=_what_grows,
    hook='MemoryLeakHook',
)

_STOPS = (
    MEMORY_STOP,
    signature(
        Rank.OWN_STOP,
        Finding(
            'non-finite',
            'mmoom stopped the run, since too many steps were non-finite.',
            (_REPLAY, LEAVE_FP16),
            certain=True,
        ),
        'Training stopped, since ... were non-finite',
        read=_why_non_finite,
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_STOP,
        Finding(
            'non-finite',
            'mmoom found NaN or infinity in the weights.',
            ('Start from an earlier checkpoint.',),
            certain=True,
        ),
        'The weights ... are non-finite',
        read=_why_non_finite,
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_STOP,
        Finding(
            'non-finite',
            'mmoom stopped the run, since the gradients overflowed in fp16 at every step.',
            ("Set loss_scale='dynamic', or use bfloat16 or fp32.",),
            certain=True,
        ),
        'Training stopped, since GradScaler dropped',
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_STOP,
        Finding(
            'divergence',
            'mmoom stopped a run that diverged, and that it could not save by rewinding.',
            (
                _REPLAY,
                'Look for a fault in the loss, in the scale of the inputs or targets, or in the '
                "optimizer's eps.",
            ),
            certain=True,
        ),
        'Training stopped at iteration ... since it diverged',
        hook='DivergenceHook',
    ),
    signature(
        Rank.OWN_STOP,
        Finding(
            'divergence',
            'mmoom stopped the run, since too many batches were harmful spikes.',
            (_REPLAY, 'Look at the scale of the inputs, the targets and the loss.', LOWER_THE_RATE),
            certain=True,
        ),
        'Training stopped, since ... were spikes',
        hook='DivergenceHook',
    ),
    signature(
        Rank.OWN_STOP,
        Finding(
            'not-memory',
            'mmoom stopped the run, since too many batches had a bad file or label.',
            _FIX_THE_SAMPLES,
            certain=True,
        ),
        'stopped, since ... had a bad sample',
        'stopped, since ... samples were bad',
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_STOP,
        _GROWTH,
        'Stopped at a leak, as stop_on_leak asks',
        read=_what_grows,
        hook='MemoryLeakHook',
    ),
)
_WARNINGS = (
    LEAK_WARNING,
    signature(
        Rank.OWN_WARNING,
        Finding(
            'non-finite',
            'mmoom met a non-finite step, and kept it out of the weights.',
            ('If the message blames a sample, fix or remove it.', FIND_BAD_SAMPLES, _REPLAY),
            certain=True,
        ),
        'was skipped: ... non-finite',
        'was skipped: the loss was finite, but',
        'was run again in fp32, since',
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_WARNING,
        Finding(
            'non-finite',
            "mmoom found NaN or infinity in an evaluation, so its scores can't be trusted.",
            ('If the message blames a sample, fix or remove it.', LEAVE_FP16),
            certain=True,
        ),
        'had non-finite outputs, so its scores',
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_WARNING,
        Finding(
            'divergence',
            'mmoom skipped a spike, or rewound a run that diverged.',
            (f'If that happens often: {LOWER_THE_RATE}', FIND_BAD_SAMPLES, _REPLAY),
            certain=True,
        ),
        'was skipped as a spike:',
        'training diverged at iteration ... were rewound',
        hook='DivergenceHook',
    ),
    signature(
        Rank.OWN_WARNING,
        Finding(
            'not-memory', 'mmoom left out a bad file or label.', _FIX_THE_SAMPLES, certain=True
        ),
        _logged('goes on without'),
        _logged('was skipped for'),
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_WARNING,
        Finding(
            'not-memory',
            'mmoom saw no target in any sample, so the model learns only background.',
            (remedies.CHECK_CLASS_NAMES, FIND_BAD_SAMPLES),
        ),
        'no sample of the first ... iterations had a target',
        hook='NaNSkipHook',
    ),
    signature(
        Rank.OWN_WARNING,
        Finding(
            'batch-too-large',
            'Memory ran out, and mmoom got past it.',
            ('Nothing has to change. To spare the retries: `mmoom fit CONFIG`.',),
        ),
        _logged('ran out of memory'),
        _logged('fit in memory even alone.'),
        _logged('since no plan fits in memory'),
        read=_memory_causes,
        hook='AutoBatchHook',
    ),
)
SIGNATURES = (*_STOPS, *_WARNINGS)
