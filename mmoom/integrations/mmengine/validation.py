"""Keep a checkpoint during each validation, so that a failure there loses no training."""

from __future__ import annotations

import functools
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

from mmengine.runner import Runner

from mmoom.integrations.mmengine.checkpoint import save_rescue_checkpoint
from mmoom.integrations.mmengine.checkpoint_files import Pointer
from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.integrations.mmengine.saving import Saving
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.utils.models import device_of
from mmoom.utils.patching import patched, patched_method

_NAME = 'mmoom_before_val.pth'


def insure_validations(runner: Runner, saving: Saving, cleanup: ExitStack) -> None:
    """It is saved first, since a process that is killed can't save anything."""
    if (loop := runner.val_loop) is not None:
        insured = functools.partial(_validate, runner, saving, loop.run)
        cleanup.enter_context(patched_method(loop, 'run', insured))


def _validate(runner: Runner, saving: Saving, validate: Callable[[], Any]) -> Any:
    journal, peers = journal_of(runner), peers_of(runner)
    journal.iteration = runner.iter
    is_spoiled = False
    with journal.optional('check the weights before validation'):
        model = unwrapped(runner.model)
        is_spoiled = saving.has_unsaved_steps and bool(non_finite_weights(model, device_of(model)))
    is_wanted, is_spoiled_anywhere = peers.highest(saving.has_unsaved_steps, is_spoiled)
    if not is_wanted or is_spoiled_anywhere:  # --resume should then take the last checkpoint
        return validate()
    pointer, path, before = Pointer(runner.work_dir), None, None
    try:
        before = pointer.read()
        path = save_rescue_checkpoint(runner, _NAME, for_resume=True)
    except Exception as error:
        journal.say(f'could not save a checkpoint before validation ({error}).', logging.WARNING)
    # This also waits for rank 0 to save: the launcher kills it once a rank exits.
    path = None if peers.highest(path is None)[0] else path
    saving.has_unsaved_steps = True

    def remove(even_if_last: bool) -> None:
        nonlocal path
        if path is None or peers.rank != 0:
            return
        with journal.optional('remove the checkpoint from before validation'):
            if pointer.names(path):
                if before is None and even_if_last:
                    pointer.path.unlink()
                # A run that resumed from this file may have no other.
                elif before and not pointer.names(before) and _exists(before):
                    pointer.write(before)
                else:
                    return
            Path(path).unlink()
            path = None

    try:
        with patched(saving, 'remove_spare', lambda: remove(even_if_last=False)):
            metrics = validate()
    except BaseException as error:
        if path is not None:
            record_failed_validation(runner, error, path)
        raise
    remove(even_if_last=True)
    return metrics


def record_failed_validation(runner: Runner, error: BaseException, checkpoint: str) -> None:
    journal = journal_of(runner)
    journal.iteration = runner.iter
    message = (
        f'Validation after iteration {runner.iter} ended with {type(error).__name__}. The '
        f'training up to there is in {checkpoint}, and --resume goes on from it.'
    )
    journal.record('checkpoint', 'keep', message, logging.ERROR, checkpoint=checkpoint)


def _exists(checkpoint: str) -> bool:
    return '://' in checkpoint or Path(checkpoint).exists()
