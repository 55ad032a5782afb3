"""Keep a checkpoint during each validation, so that a failure there loses no training."""

from __future__ import annotations

import functools
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

from mmengine.runner import Runner

from mmoom.integrations.mmengine.checkpoint import save_rescue_checkpoint
from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.integrations.mmengine.saving import Saving
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.utils.forward_state import device_of
from mmoom.utils.patching import patched

_NAME = 'mmoom_before_val.pth'


def insure_validations(runner: Runner, saving: Saving, cleanup: ExitStack) -> None:
    """It is saved first, since a process that is killed can't save anything."""
    if (loop := runner.val_loop) is not None:
        insured = functools.partial(_validate, runner, saving, loop.run)
        cleanup.enter_context(patched(loop, 'run', insured))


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
    pointer, path, before = Path(runner.work_dir) / 'last_checkpoint', None, None
    try:
        before = pointer.read_text() if pointer.exists() else None
        path = save_rescue_checkpoint(runner, _NAME, for_resume=True)
    except Exception as error:
        journal.say(f'could not save a checkpoint before validation ({error}).', logging.WARNING)
    # This also waits for rank 0 to save: the launcher kills it once a rank exits.
    path = None if peers.highest(path is None)[0] else path
    saving.has_unsaved_steps = True

    def remove() -> None:
        nonlocal path
        # A run that resumed from this file may have no other.
        if path is not None and peers.rank == 0 and before != path:
            with journal.optional('remove the checkpoint from before validation'):
                if pointer.read_text() == path:
                    pointer.unlink() if before is None else pointer.write_text(before)
                Path(path).unlink()
            path = None

    try:
        with patched(saving, 'remove_spare', remove):
            metrics = validate()
    except BaseException as error:
        if path is not None:
            message = (
                f'Validation after iteration {runner.iter} ended with {type(error).__name__}. The '
                f'training up to there is in {path}, and --resume goes on from it.'
            )
            journal.record('checkpoint', 'keep', message, logging.ERROR, checkpoint=path)
        raise
    remove()
    return metrics
