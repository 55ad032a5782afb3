"""Decide whether a score may be compared with earlier ones, which takes the same samples."""

from __future__ import annotations

import hashlib
import math
import os

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook, ParamSchedulerHook
from mmengine.optim import ReduceOnPlateauParamScheduler
from mmengine.runner import Runner

from mmoom.integrations.mmengine.joined_results import Coverage
from mmoom.integrations.mmengine.runner import journal_of, schedulers_of

# It is kept in the message hub beside the best score, so the two are saved and resumed together.
_KEY = 'mmoom_scored_samples'
_ALL = 'all'


def steering_hooks(runner: Runner) -> list[Hook]:
    kinds = (CheckpointHook, ParamSchedulerHook, EarlyStoppingHook)
    return [hook for hook in runner.hooks if isinstance(hook, kinds)]


def is_comparable(runner: Runner, coverage: Coverage | None) -> bool:
    """The first score sets the samples. One of all samples replaces any that lacked some."""
    hub = runner.message_hub
    now = _marks_of(coverage) if coverage and coverage.bad else _ALL
    # A run that had no hooks before it was resumed has left nothing out.
    before = hub.runtime_info.get(_KEY, _ALL if _best_keys(runner) else now)
    if set(now.split()).isdisjoint(before.split()):
        if now != _ALL:
            return False
        _forget_scores(runner)
    hub.update_info(_KEY, now)
    return True


def _marks_of(coverage: Coverage) -> str:
    """Either shows the same samples: paths outlast a shuffle, and positions a move of the data."""
    paths = [sample.file for sample in coverage.bad]
    ways = sorted(paths), list(zip(coverage.positions, map(os.path.basename, paths)))
    texts = (ascii([coverage.scored, way]) for way in ways)
    return ' '.join(hashlib.sha256(text.encode()).hexdigest() for text in texts)


def _best_keys(runner: Runner) -> list[str]:
    info = runner.message_hub.runtime_info
    return [key for key in info if str(key).startswith(('best_score', 'best_ckpt'))]


def _forget_scores(runner: Runner) -> None:
    for key in _best_keys(runner):
        del runner.message_hub.runtime_info[key]
    for hook in runner.hooks:
        if isinstance(hook, EarlyStoppingHook):
            hook.best_score, hook.wait_count = -math.inf if hook.rule == 'greater' else math.inf, 0
        elif isinstance(hook, CheckpointHook):  # it would delete the file that it knows as the best
            hook.best_ckpt_path = None
            hook.best_ckpt_path_dict = dict.fromkeys(getattr(hook, 'best_ckpt_path_dict', ()))
    for scheduler in schedulers_of(runner):
        if isinstance(scheduler, ReduceOnPlateauParamScheduler):
            scheduler.best, scheduler.num_bad_epochs = scheduler.rule_worse, 0
    journal_of(runner, 'val').record(
        'data',
        'whole_score',
        'these scores are of all samples, and earlier ones were not. So the choice of the best '
        'checkpoint, schedulers and early stopping start again from them. Earlier files stay.',
    )
