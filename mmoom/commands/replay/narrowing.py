"""Does a saved step's fault come back? If so, with which sample, and at which operator?"""

from __future__ import annotations

from typing import Any, Iterator

from mmoom.batch.samples import flaws_in_words
from mmoom.commands.replay.operators import Operation, Trace
from mmoom.commands.replay.saved_step import SavedStep
from mmoom.divergence.messages import describe_spikes
from mmoom.nonfinite import messages
from mmoom.nonfinite.first_bad_module import Probe
from mmoom.step.recipe import Outcome, Status
from mmoom.utils.text import listed

_KINDS = dict(
    overflow='non-finite values',
    non_finite='non-finite values',
    spike='a spike',
    out_of_memory='a failed allocation',
    error='an error',
)
_NON_FINITE = (Status.OVERFLOW, Status.NON_FINITE)


def narrow(step: SavedStep, header: dict[str, Any], debugs: bool) -> Iterator[str]:
    """The lines of the answer, each as soon as it is known."""
    saved = _KINDS.get(header['fault']['kind'], 'a fault')
    yield f'Iteration {header["iter"]} had {saved} on {header["device"]}.'
    outcome, device = step.run(), step.context.device.type
    if not outcome.status:
        yield f'The fault did not come back on {device}: the loss is {outcome.loss or 0:.4g}.'
        yield _why_not(header, device)
        return
    which = 'The fault came back' if _kind(outcome) == saved else 'Another fault came'
    yield f'{which} on {device}: {_what(step, outcome)}.'
    place, samples = step.place, step.samples

    rows = range(len(samples)) if len(samples) > 1 else ()
    alone = {row: step.run([row]) for row in rows}
    guilty = [row for row, its in alone.items() if its.status and _kind(its) == _kind(outcome)]
    if alone and not guilty:
        yield 'No sample has it alone, so it needs the samples together.'
    elif alone and len(guilty) == len(alone):
        yield 'Each sample has it alone, so look at the weights or the code, and not at the data.'
    else:
        yield f'The sample: {listed([samples[row].name for row in guilty or [0]])}.'
    yield from flaws_in_words(samples)

    subset, operation = guilty[:1] or None, None
    if outcome.status in _NON_FINITE:
        probe = Probe(step.context.model)
        step.run(subset, probe.attached)
        yield from [probe.origin.sentence] if probe.origin else []
        if operation := _traced(step, subset).last_origin:
            yield f'The first bad operator: {operation.describe()}. {_inputs_of(operation)}'
    elif outcome.status is Status.SPIKE:
        sound = [row for row, its in alone.items() if not its.status][:1]
        found = sound and _traced(step, subset).first_much_larger_than(_traced(step, sound))
        if found:
            operation, usual = found
            yield (
                f'The first bad operator: {operation.describe()}. Its result reaches '
                f'{operation.largest:.3g}, and {usual:.3g} with {samples[sound[0]].name}.'
            )
        else:
            yield 'No operator stands out: that needs a sound sample whose values are far smaller.'
    if place:
        yield f'The error was raised {place}.'
    if debugs and operation:
        step.run(subset, Trace(step.context.model, operation.key).recording)
    elif debugs and place:
        step.run(subset, debugs_errors=True)


def _kind(outcome: Outcome) -> str:
    return _KINDS[outcome.status.name.lower()]


def _what(step: SavedStep, outcome: Outcome) -> str:
    fault = outcome.culprits[0]
    if outcome.status in _NON_FINITE:
        return messages.FaultReport([messages.RankReport(fault, [], None)]).what()
    return (
        describe_spikes(step.spikes) if outcome.status is Status.SPIKE else fault.text.rstrip('.')
    )


def _traced(step: SavedStep, samples: list[int] | None) -> Trace:
    trace = Trace(step.context.model)
    step.run(samples, trace.recording)
    return trace


def _inputs_of(operation: Operation) -> str:
    if operation.was_given_bad_values:
        return 'Its input, from the batch or the weights, was non-finite already.'
    return f'Its inputs were finite, and at most {operation.largest_input:.3g} in size.'


def _why_not(header: dict[str, Any], device: str) -> str:
    reasons = [f'{header["device"]} and its precision'] * (header['device'] != device)
    reasons += ["another rank's batch"] * (header['ranks'] > 1)
    reasons += ['the memory that was free'] * (header['fault']['kind'] == 'out_of_memory')
    reasons += ["the run's hooks, which a replay leaves out", 'kernels that are not deterministic']
    return f'It may depend on {", on ".join(reasons[:-1])}, or on {reasons[-1]}.'
