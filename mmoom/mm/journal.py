"""The one journal that a Runner's hooks share."""

from __future__ import annotations

from pathlib import Path
from weakref import WeakKeyDictionary

from mmengine.runner import Runner

from mmoom.step.journal import Journal

_JOURNALS: WeakKeyDictionary[Runner, Journal] = WeakKeyDictionary()


def journal_of(runner: Runner, phase: str = 'train', batch_idx: int = 0) -> Journal:
    """Return the runner's journal, set to the current iteration or evaluation batch."""
    if runner not in _JOURNALS:
        _JOURNALS[runner] = Journal(runner.logger, Path(runner.log_dir) / 'mmoom', runner.rank)
    journal = _JOURNALS[runner]
    journal.phase = phase
    journal.iteration = (runner.iter if phase == 'train' else batch_idx) + 1
    return journal
