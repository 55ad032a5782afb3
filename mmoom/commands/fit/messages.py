"""What `mmoom fit` prints."""

from __future__ import annotations

from typing import Iterator, Sequence

from mmoom.commands.fit.batch_and_lr import BatchAndLR
from mmoom.commands.fit.cfg_options import command_line
from mmoom.commands.fit.measure import Measurement
from mmoom.utils.units import format_bytes


def answer(found: Measurement, recipe: BatchAndLR, given: Sequence[str]) -> str:
    def choice(purpose: str, batch: int) -> str:
        accumulation = recipe.accumulation_for(batch)
        gpus = f' x {recipe.gpus} GPUs' if recipe.gpus > 1 else ''
        return (
            f'{purpose} (batch {batch} x accumulation {accumulation}{gpus} = '
            f'{batch * accumulation * recipe.gpus} samples an update):\n  '
            + command_line(given, recipe.options_for(batch, found.loss_is_summed))
        )

    divisor = recipe.largest_divisor(found.largest)
    paragraphs = [
        f'Largest batch: {found.largest}{" or more" if found.is_capped else ""}. It peaks at '
        f'{format_bytes(found.peak)} of {format_bytes(found.limit)} ({found.limit_name}).\n'
        + _samples(found),
        choice("To keep the config's effective batch", divisor),
    ]
    if found.largest != divisor:
        paragraphs.append(choice('To use the largest batch', found.largest))
    paragraphs.append('\n'.join(_notes(found, recipe, divisor)))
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


def _notes(found: Measurement, recipe: BatchAndLR, divisor: int) -> Iterator[str]:
    if found.has_live_batch_norm and divisor < recipe.batch:
        yield (
            f'BatchNorm will see fewer than {recipe.batch} samples, which accumulation '
            "doesn't make up for. AutoBatchHook may fit the whole batch, by recomputing."
        )
    if found.loss_is_summed:
        yield 'The loss grows with the batch. The printed options allow for that.'
    effective = recipe.per_update * recipe.gpus
    if recipe.tuned_for not in (None, effective) and not recipe.scales_itself:
        yield (
            f"The config's learning rate is for {recipe.tuned_for} samples an update, says "
            f'auto_scale_lr.base_batch_size, but with --gpus {recipe.gpus} it has {effective}.'
        )
