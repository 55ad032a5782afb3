"""Build the user's Runner and stop just before training, without leaving any files."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any, Callable, TypeVar

from mmengine import Config
from mmengine.hooks import EMAHook, Hook, RuntimeInfoHook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmoom.commands.config import dicts_in

Result = TypeVar('Result')


class _Finished(BaseException):
    """Raised to exit the Runner before its first iteration."""


class _RunInsteadOfTraining(Hook):
    priority = 'LOWEST'

    def __init__(self, work: Callable[[Runner], Any]) -> None:
        self.work = work
        self.has_started = False

    def before_train(self, runner: Runner) -> None:
        self.has_started = True
        if isinstance(runner.optim_wrapper, OptimWrapperDict):
            raise ValueError('it trains with several optimizers, and only one can be measured.')
        raise _Finished(self.work(runner))


def with_runner(config: Config, work: Callable[[Runner], Result]) -> Result:
    """Call `work` with a Runner that has its model, weights, optimizer, EMA copy and dataset."""
    hook = _RunInsteadOfTraining(work)
    with tempfile.TemporaryDirectory(prefix='mmoom_fit_') as folder:
        try:
            runner = Runner.from_cfg(_without_side_effects(config, Path(folder)))
            runner.train_dataloader  # noqa: B018 (it is built here, while `exclude` is seen)
            # Other hooks may write files or call services, and hold no model.
            runner.hooks[:] = [h for h in runner.hooks if isinstance(h, (EMAHook, RuntimeInfoHook))]
            runner.register_hook(hook)
            runner.train()
        except _Finished as finished:
            return finished.args[0]
        except Exception as error:
            if hook.has_started:
                raise
            raise ValueError(f"the run can't start. {type(error).__name__}: {error}") from error
    raise ValueError("its training loop never calls the hooks' before_train.")


def _without_side_effects(original: Config, folder: Path) -> Config:
    config = copy.deepcopy(original)
    for key in ('cfg', 'dataloader', 'evaluator'):
        config[f'val_{key}'] = config[f'test_{key}'] = None
    config.visualizer = config.param_scheduler = None
    config.work_dir, config.experiment_name = str(folder), folder.name
    config.launcher, config.log_level, config.resume, config.compile = 'none', 'ERROR', False, False
    randomness = config.get('randomness') or {}
    config.randomness = {**randomness, 'seed': randomness.get('seed') or 0}
    config.train_dataloader.update(num_workers=0, persistent_workers=False)
    for key in ('prefetch_factor', 'multiprocessing_context', 'timeout'):  # these need workers
        config.train_dataloader.pop(key, None)
    config.optim_wrapper.pop('accumulative_counts', None)  # trials simulate accumulation
    for _, part in dicts_in(config.model):
        if 'random_size_range' in part:  # a random batch resize: always use its largest size
            part.update(random_size_range=(max(part['random_size_range']),) * 2, interval=1)
    return config
