"""Run `mmoom fit`: load a config, measure it, and return the text to print."""

from __future__ import annotations

import os
import sys
from contextlib import redirect_stdout
from typing import Sequence

from mmengine import Config

from mmoom.commands.failure import describe_error
from mmoom.commands.fit.batch_and_lr import BatchAndLR
from mmoom.commands.fit.build_runner import dicts_in, with_runner
from mmoom.commands.fit.cfg_options import parse_options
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
            found = with_runner(config, lambda runner: measure(runner, config, setup, limit, print))
        return answer(found, setup, given)
    except (OSError, ValueError):
        raise
    except (Exception, SystemExit) as error:  # from the user's model, dataset or settings
        raise ValueError(f"{path} can't be measured. {describe_error(error)}") from error


def load_config(path: str, given: Sequence[str]) -> Config:
    options = parse_options(given)
    if os.path.isdir(path):  # mmengine would say that it doesn't exist
        raise ValueError(f'{path} is a folder. Give a config file.')
    try:
        config = Config.fromfile(path)
        config.merge_from_dict(options)
    except (Exception, SystemExit) as error:  # a config is a program, so it can raise anything
        raise ValueError(f"{path} can't be loaded. {type(error).__name__}: {error}") from error
    return config


def _hook_memory_limit(config: Config) -> int | None:
    for hook in dicts_in([config.get('custom_hooks'), config.get('default_hooks')]):
        if 'AutoBatchHook' in str(hook.get('type')):
            return OOMOptions(hook.get('memory_limit')).limit
    return None
