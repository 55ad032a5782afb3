"""Run `mmoom fit`: load a config, measure it, and return the text to print."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import Sequence

from mmengine import Config

from mmoom.commands.config import hooks_of, load_config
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
        return answer(found, setup, given)
    except (OSError, ValueError):
        raise
    except (Exception, SystemExit) as error:  # from the user's model, dataset or settings
        raise ValueError(f"{path} can't be measured. {describe_error(error)}") from error


def _hook_memory_limit(config: Config) -> int | None:
    for name in ('AutoBatchHook', 'GuardHook'):
        for hook in hooks_of(config):
            if name in str(hook.get('type')) and 'memory_limit' in hook:
                return OOMOptions(hook['memory_limit']).limit
    return None
