"""What `mmoom fit` prints."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from mmoom.commands.config import command_line
from mmoom.commands.fit.batch_and_lr import BatchAndLR
from mmoom.commands.fit.measure import Measurement
from mmoom.utils.units import format_bytes


def answer(
    found: Measurement, setup: BatchAndLR, given: Sequence[str], for_the_hook: Mapping[str, Any]
) -> str:
    """`for_the_hook` are the options that turn AutoBatchHook on."""

    def choice(purpose: str, batch: int) -> str:
        accumulation = setup.accumulation_for(batch)
        gpus = f' x {setup.gpus} GPUs' if setup.gpus > 1 else ''
        return (
            f'{purpose} (batch {batch} x accumulation {accumulation}{gpus} = '
            f'{batch * accumulation * setup.gpus} samples an update):\n  '
            + command_line(given, setup.options_for(batch, found.loss_is_summed))
        )

    divisor = setup.largest_divisor(found.largest)
    paragraphs = [
        f'Largest batch: {found.largest}{" or more" * (found.largest == found.most)}. It peaks '
        f'at {format_bytes(found.peak)} of {format_bytes(found.limit)} ({found.limit_name}).\n'
        + _samples(found),
    ]
    if found.exact and found.largest < setup.batch <= found.exact.largest:
        line = command_line(given, for_the_hook) if for_the_hook else 'The config has it already.'
        paragraphs.append(
            f"To keep the config's own batch of {setup.batch}, with the same weights as on a "
            f'larger device, train with AutoBatchHook:\n  {line}'
        )
    paragraphs.append(choice("To keep the config's effective batch", divisor))
    if found.largest != divisor:
        paragraphs.append(choice('To use the largest batch', found.largest))
    paragraphs.append('\n'.join(_notes(found, setup, divisor)))
    return '\n\n'.join(filter(None, paragraphs))


def _samples(found: Measurement) -> str:
    survey, weights = found.survey, [draw.weight for draw in found.survey.extremes()]
    text = (
        f'Measured on the heaviest of {len(survey.seen)} samples: up to '
        f'{max(w.height for w in weights)} px high, {max(w.width for w in weights)} px wide and '
        f'{max(w.instances for w in weights)} instances.'
    )
    if len(survey.seen) == found.dataset_size:
        return text
    if survey.annotations_read:
        return f'{text} They were chosen by the annotations of {survey.annotations_read}.'
    return f'{text} The dataset has {found.dataset_size}, so a rare heavier one may be missed.'


def _notes(found: Measurement, setup: BatchAndLR, divisor: int) -> Iterator[str]:
    if exact := found.exact:
        means = (
            'recomputing' if exact.plan.on_device is None else 'offloading activations to the host'
        )
        or_more = ' or more' * (exact.largest == found.most)
        yield (
            f'With AutoBatchHook, a batch of {exact.largest}{or_more} '
            f'trains with the same weights as on a larger device, by {means}. A sample then took '
            f'{exact.slowdown:.1f} times as long. A smaller batch gets a faster plan.'
        )
    if found.has_live_batch_norm and divisor < setup.batch:
        yield (
            f'BatchNorm will see fewer than {setup.batch} samples, which accumulation '
            "doesn't make up for."
        )
    if found.loss_is_summed:
        yield 'The loss grows with the batch. The printed options allow for that.'
    effective = setup.per_update * setup.gpus
    if setup.tuned_for not in (None, effective) and not setup.scales_itself:
        yield (
            f"The config's learning rate is for {setup.tuned_for} samples an update, says "
            f'auto_scale_lr.base_batch_size, but with --gpus {setup.gpus} it has {effective}.'
        )
