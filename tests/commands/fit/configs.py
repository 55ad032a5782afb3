"""Config files for `mmoom fit`, and real training with what it prints."""

import re
import shlex
from unittest import mock

from mmengine import Config
from mmengine.runner import Runner

from mmoom.commands.config import parse_options
from tests.support import runs, zoo
from tests.support.runs import Run


def write_config(folder, model='toy', batch=16, dataset=None, **more):
    toolbox, model = (None, dict(type='Toy')) if model == 'toy' else zoo.narrowed(model)
    rectangles = dict(type='mmengine.Rectangles', length=64, size=32, toolbox=toolbox)
    config = dict(
        default_scope=toolbox or 'mmengine',
        model=model,
        work_dir=str(folder / 'work'),
        train_dataloader=dict(
            batch_size=batch,
            sampler=dict(type='DefaultSampler', shuffle=False),
            collate_fn=dict(type='yolov5_collate' if toolbox == 'mmyolo' else 'pseudo_collate'),
            dataset={**rectangles, **(dataset or {})},
        ),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=1e-4, momentum=0.9)),
        default_hooks=dict(checkpoint=None),
        randomness=dict(seed=0),
        env_cfg={},
        log_level='ERROR',
    )
    path = folder / 'config.py'
    plain = Config({**config, **more})._cfg_dict.to_dict()
    path.write_text(''.join(f'{key} = {value!r}\n' for key, value in plain.items()))
    return path


def largest_in(answer):
    return int(re.match(r'Largest batch: (\d+)', answer)[1])


def choices_in(answer):
    """Each printed line's options, as a shell and train.py would read them."""
    lines = [line for line in answer.splitlines() if line.startswith('  --cfg-options')]
    return [parse_options(shlex.split(line)[1:]) for line in lines]


def train_with(path, options, limit=None):
    config = Config.fromfile(path)
    config.merge_from_dict(options)
    config.experiment_name = f'fitted{next(runs._NAMES)}'
    if limit:
        config.custom_hooks = [dict(type='mmoom.AutoBatchHook', memory_limit=limit)]
    with mock.patch('mmengine.runner.runner.collect_env', dict):
        runner = Runner.from_cfg(config)
    runner.train()
    return Run(runner)
