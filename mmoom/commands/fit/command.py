"""Run `mmoom fit`: load a config, measure it, and return the text to print."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import Any, Sequence

from mmengine import Config

from mmoom.commands.config import dicts_in, load_config
from mmoom.commands.failure import describe_error
from mmoom.commands.fit.batch_and_lr import BatchAndLR
from mmoom.commands.fit.build_runner import with_runner
from mmoom.commands.fit.measure import measure
from mmoom.commands.fit.messages import answer
from mmoom.oom.policy import OOMOptions


def fit(path: str, given: Sequence[str], memory_limit: str | None, gpus: int) -> str:
    """`given` are the words of --cfg-options. Progress goes to stderr."""
    if gpus < 1:
        raise ValueError(f'--gpus must be 1 or more, not {gpus}.')
    limit = OOMOptions(memory_limit).limit
    try:
        with redirect_stdout(sys.stderr):  # datasets and checkpoint loaders print
            config = load_config(path, given)
            setup, limit = BatchAndLR(config, gpus), limit or _hook_memory_limit(config)
            found = with_runner(config, lambda runner: measure(runner, config, setup, limit))
        return answer(found, setup, given, _options_for_the_hook(config, memory_limit))
    except (OSError, ValueError):
        raise
    except (Exception, SystemExit) as error:  # from the user's model, dataset or settings
        raise ValueError(f"{path} can't be measured. {describe_error(error)}") from error


def _hook_memory_limit(config: Config) -> int | None:
    limits = (hook['memory_limit'] for _, hook in _entries_of(config) if 'memory_limit' in hook)
    return OOMOptions(next(limits, None)).limit


def _options_for_the_hook(config: Config, memory_limit: str | None) -> dict[str, Any]:
    """Those that give the run AutoBatchHook, with the limit that was measured against."""
    entries = _entries_of(config)
    path = entries[0][0] if entries else 'default_hooks.auto_batch'
    options = {} if entries else {f'{path}.type': 'mmoom.AutoBatchHook'}
    return {**options, f'{path}.memory_limit': memory_limit} if memory_limit else options


def _entries_of(config: Config) -> list[tuple[str, Any]]:
    """With their paths. AutoBatchHook's arguments win over GuardHook's, so it comes first."""
    hooks = list(dicts_in({key: config.get(key) for key in ('custom_hooks', 'default_hooks')}))
    return [
        (path, hook)
        for name in ('AutoBatchHook', 'GuardHook')
        for path, hook in hooks
        if name in str(hook.get('type'))
    ]
