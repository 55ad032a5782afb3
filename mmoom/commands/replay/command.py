"""Run `mmoom replay`: build the model from its config, and load the saved step into it."""

from __future__ import annotations

import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Callable, Sequence

import torch
from mmengine import Config
from mmengine.runner import Runner

from mmoom.commands.config import load_config
from mmoom.commands.replay.narrowing import narrow
from mmoom.commands.replay.saved_step import SavedStep
from mmoom.replay.model_copy import leave_out_changes, leave_out_settings, text_of
from mmoom.replay.policy import CONFIG_NAME
from mmoom.replay.step_file import read_contents, read_header


def replay(
    path: Path,
    config_path: str | None,
    given: Sequence[str],
    debugs: bool,
    say: Callable[[str], None],
) -> None:
    """`given` are the words of --cfg-options."""
    header = read_header(path)
    if config_path is None:
        beside = path.with_name(CONFIG_NAME)
        hint = f" The run's is {beside}. It is a program, so read it first if it is not yours."
        raise ValueError(f'Give the config with --config.{hint * beside.exists()}')
    say(f'The model is built from {config_path}.')
    with tempfile.TemporaryDirectory(prefix='mmoom_replay_') as folder:
        with redirect_stdout(sys.stderr):
            runner = _build(config := load_config(config_path, given), folder, say)
            contents = read_contents(path)
            saved_config = contents.get('model_config')
            if given:
                with suppress(Exception):  # the changes may be what makes the model build here
                    unchanged = _build(
                        named := load_config(config_path, ()), folder, lambda _: None
                    )
                    leave_out_changes(contents, unchanged.model, runner.model)
                    config = named
            if saved_config not in (None, text_of(config.model)):
                leave_out_settings(contents, runner.model)
        for line in narrow(SavedStep(runner, header, contents), header, debugs):
            say(line)


def _build(config: Config, folder: str, say: Callable[[str], None]) -> Runner:
    """Only the model and its optimizer, so neither the data nor any checkpoint has to be there."""
    if 'model' not in config or 'optim_wrapper' not in config:
        raise ValueError('the config needs a model and an optim_wrapper.')
    wrapper = config.optim_wrapper
    # Only the wrapper's precision and loss scale matter, as a replay makes no update.
    for key in ('accumulative_counts', 'paramwise_cfg', 'constructor'):
        wrapper.pop(key, None)
    wrapper.optimizer = dict(type='SGD', lr=0.0)
    if 'Amp' in str(wrapper.get('type')) and not torch.cuda.is_available():
        wrapper = dict(type='OptimWrapper', optimizer=wrapper.optimizer)
        say('The run used mixed precision. There is no GPU here, so the step runs in fp32.')
    runner = Runner(
        config.model,
        folder,
        data_preprocessor=config.get('data_preprocessor'),
        default_scope=config.get('default_scope', 'mmengine'),
        randomness=dict(seed=0),
        log_level='ERROR',
        experiment_name=Path(tempfile.mkdtemp(dir=folder)).name,
    )
    runner.optim_wrapper = runner.build_optim_wrapper(wrapper)
    return runner
