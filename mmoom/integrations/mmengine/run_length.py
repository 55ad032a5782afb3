"""Keep `max_iters` true when a run resumes with epochs of another length."""

from __future__ import annotations

import logging

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmoom.integrations.mmengine.private import set_max_iters
from mmoom.integrations.mmengine.runner import journal_of, wrappers_of


def correct_max_iters(runner: Runner, batches_done: int = 0) -> None:
    """mmengine counts all epochs by the new length, and its accumulation fails beyond that count.

    `batches_done` are those of `runner.epoch`.
    """
    loop = runner.train_loop
    if not isinstance(loop, EpochBasedTrainLoop):
        return
    left = (loop.max_epochs - loop.epoch) * len(loop.dataloader) - batches_done
    if left < 0 or loop.iter + left == loop.max_iters:
        return
    set_max_iters(loop, loop.iter + left)
    runner.message_hub.update_info('max_iters', loop.max_iters)
    for wrapper in wrappers_of(runner):
        wrapper.initialize_count_status(runner.model, loop.iter, loop.max_iters)
    journal_of(runner).say(
        f'an epoch now has {len(loop.dataloader):,} batches, so the run ends at iteration '
        f'{loop.max_iters:,}. Schedulers that count iterations keep their earlier plan.',
        logging.WARNING,
    )
