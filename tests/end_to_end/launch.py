"""Training runs in fresh processes, through mmdet's own train.py."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from mmengine import Config

from mmoom.events.file import read_events
from tests.support import devices, zoo
from tools.stacks import device_environ

ROOT = Path(__file__).resolve().parents[2]
BCCD = ROOT.parent / 'shared' / 'data' / 'bccd'
HOOK_NAMES = ('NaNSkipHook', 'AutoBatchHook', 'MemoryLeakHook')
PREFIXED_HOOKS = [dict(type=f'mmoom.{name}') for name in (*HOOK_NAMES, 'DivergenceHook')]


@dataclass
class Launched:
    work_dir: Path
    status: int
    output: str

    def succeeded(self):
        assert self.status == 0, self.output[-4000:]
        return self

    @property
    def log(self):
        (path,) = self.work_dir.glob('*/*.log')
        return path.read_text()

    @property
    def checkpoint(self):
        return torch.load(self.work_dir / 'epoch_1.pth', map_location='cpu', weights_only=False)

    @property
    def scalars(self):
        (path,) = self.work_dir.glob('*/vis_data/scalars.json')
        return [json.loads(line) for line in path.read_text().splitlines()]

    def events(self, kind, action):
        (path,) = self.work_dir.glob('*/mmoom/events_rank0.jsonl')
        return [e for e in read_events(path) if (e['kind'], e['action']) == (kind, action)]


def launch(config, work_dir, *arguments, python=sys.executable, environment=None):
    """`config` is a file or a dict. On the CPU, the process can't import from the checkout."""
    work_dir.mkdir(exist_ok=True)
    if isinstance(config, dict):
        Config(config).dump(str(work_dir / 'config.py'))
        config = work_dir / 'config.py'
    command = [python, ROOT / 'tools' / 'train.py', config, '--work-dir', work_dir, *arguments]
    settings = dict(
        device_environ(devices.name(), Path(__file__).parent / 'plugins'),
        **{f'{pool}_NUM_THREADS': '1' for pool in ('OMP', 'MKL', 'OPENBLAS')},
    )
    done = subprocess.run(
        command,
        cwd=work_dir,
        env={**os.environ, **settings, **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that a test can signal the whole job
    )
    return Launched(work_dir, done.returncode, done.stdout)


def voc_loader(folder, split, classes, *, batch, side):
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations', with_bbox=True),
        dict(type='Resize', scale=(side, side), keep_ratio=True),
        dict(type='RandomFlip', prob=0.5),
        dict(type='PackDetInputs'),
    ]
    return dict(
        batch_size=batch,
        sampler=dict(type='DefaultSampler', shuffle=True),
        dataset=dict(
            type='XMLDataset',
            metainfo=dict(classes=list(classes)),
            data_prefix=dict(sub_data_root=str(folder)),
            ann_file=str(folder / 'ImageSets' / 'Main' / f'{split}.txt'),
            pipeline=pipeline,
        ),
    )


def one_epoch(model, loader, hooks):
    """A config for one of zoo.MODELS. Nothing in it imports mmoom, but for the hooks' prefix."""
    return dict(
        default_scope='mmdet',
        custom_imports=dict(imports=['probes']),
        model=zoo.narrowed(model)[1],
        train_dataloader=loader,
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-3, momentum=0.9)),
        default_hooks=dict(logger=dict(type='LoggerHook', interval=1)),
        custom_hooks=[*hooks, dict(type='OriginsHook')],
        randomness=dict(seed=0),
        env_cfg=dict(dist_cfg=dict(backend='nccl')),  # mmengine 0.7 has no default for it
    )
