"""A small run that draws random numbers everywhere, and can be stopped at a chosen moment."""

import hashlib
import itertools
import os
import random
import signal
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Optional
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.registry import METRICS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from mmoom.events.file import read_events
from tests.support import devices
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call

RESUME = dict(type='ResumeHook')
FIVE_HOOKS = [*ALL_HOOKS, DIVERGENCE, RESUME]
_NAMES = itertools.count()


class Moments:
    """Counts the times that a process comes to 'step', 'load', 'validation' and 'save'."""

    counts = Counter()
    actions = {}

    @classmethod
    def reach(cls, name):
        cls.counts[name] += 1
        cls.actions.get((name, cls.counts[name]), lambda: None)()


@dataclass(frozen=True)
class Kill:
    """Sends a signal to this process, or with a `delay` to its workers too, a little later."""

    number: int = signal.SIGTERM
    delay: Optional[float] = None

    def __call__(self):
        if self.delay is None:
            signal.raise_signal(self.number)
        else:
            timer = threading.Timer(self.delay, os.killpg, [0, self.number])
            timer.daemon = True
            timer.start()


class Rows(torch.utils.data.Dataset):
    def __init__(self, length, transform=None):
        self.rows = np.random.RandomState(0).rand(length, 8).astype('float32')
        self.transform = transform

    def __len__(self):
        return len(self.rows)

    def get_data_info(self, index):
        return dict(img_path=f'{index}.jpg', width=1 + index % 3, height=2)

    def __getitem__(self, index):
        Moments.reach('load')
        row = self.rows[index][::-1] if np.random.rand() < 0.5 else self.rows[index]
        inputs = torch.tensor(row * random.uniform(0.8, 1.2)) + torch.randn(8) / 10
        inputs = inputs if self.transform is None else self.transform(inputs, index)
        return dict(inputs=inputs, labels=torch.tensor(index % 3), index=int(index))


class Mosaic:
    def __init__(self):
        self.cache = []

    def __call__(self, inputs, index):
        self.cache = [*self.cache[-3:], dict(inputs=inputs, image=np.zeros(2**17, np.uint8))]
        return inputs + random.choice(self.cache)['inputs']


class Net(BaseModel):
    """Like YOLOX, it keeps a random size for several steps. Its second head is used once."""

    def __init__(self, has_rare_head=False):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)]
            self.body = nn.Sequential(*layers, nn.Linear(16, 16), nn.Linear(16, 3))
            self.rare = nn.Linear(8, 3) if has_rare_head else None
        self.scale, self.calls, self.weight = 1.0, 0, 1.0

    def forward(self, inputs, labels, index, mode):
        inputs = torch.stack(inputs) * self.scale
        scores = self.body(inputs)
        if mode == 'predict':
            Moments.reach('validation')
            right = scores.softmax(1)[range(len(labels)), torch.stack(labels)]
            return (right + torch.rand(()) / 100).tolist()
        Moments.reach('step')
        self.calls += 1
        self.scale = random.uniform(0.9, 1.1) if self.calls % 3 == 0 else self.scale
        if self.rare is not None and self.calls == 4:
            scores = scores + self.rare(inputs)
        return dict(loss=self.weight * nn.functional.cross_entropy(scores, torch.stack(labels)))


@METRICS.register_module(force=True)
class MeanScore(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return dict(score=sum(results) / len(results))


@dataclass(frozen=True)
class Setup:
    """An epoch has `batches` steps. There is a validation and a checkpoint after each `batches`."""

    by_epoch: bool = True
    epochs: int = 3
    batches: int = 5
    workers: int = 0
    persistent: bool = True
    accumulate: int = 1
    seed: Optional[int] = 1
    transform: Optional[Callable[[], Any]] = None
    model: Callable[[], Any] = Net
    user_hooks: Callable[[], list] = list
    loader: Optional[Callable[[Any], dict]] = None
    checkpoint: Optional[dict] = field(default_factory=dict)
    optim: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)

    def build(self, folder, hooks=(), **arguments):
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        rows = Rows(4 * self.batches * ranks, self.transform and self.transform())
        train = self._loader(rows, 'DefaultSampler' if self.by_epoch else 'InfiniteSampler')
        steps = self.epochs * self.batches
        length = dict(max_epochs=self.epochs) if self.by_epoch else dict(max_iters=steps)
        every = 1 if self.by_epoch else self.batches
        checkpoint = dict(type='CheckpointHook', by_epoch=self.by_epoch, interval=every)
        checkpoint.update(save_best='toy/score', rule='greater', max_keep_ckpts=2)
        model = self.model()
        if ranks > 1:
            options = {'broadcast_buffers': False, 'bucket_cap_mb': 1e-3, **self.ddp}
            model = MMDistributedDataParallel(module=model.to(devices.device()), **options)
            arguments.update(launcher='pytorch', env_cfg=dict(dist_cfg=dict(backend='gloo')))
        saves = Call(before_save_checkpoint=_note_save)
        defaults = dict(
            train_dataloader={**train, **(self.loader(rows) if self.loader else {})},
            train_cfg=dict(by_epoch=self.by_epoch, val_interval=every, **length),
            val_dataloader=self._loader(Rows(8 * ranks), 'DefaultSampler'),
            val_cfg={},
            val_evaluator=dict(type='MeanScore'),
            optim_wrapper={
                'type': 'OptimWrapper',
                'optimizer': dict(type='AdamW', lr=0.02),
                'accumulative_counts': self.accumulate,
                **self.optim,
            },
            param_scheduler=[
                dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=8),
                dict(type='ExponentialLR', gamma=0.9, by_epoch=self.by_epoch),
            ],
            default_hooks=dict(
                checkpoint=None if self.checkpoint is None else {**checkpoint, **self.checkpoint}
            ),
            custom_hooks=[
                dict(type='EMAHook', momentum=0.1, update_buffers=True),
                saves,
                *self.user_hooks(),
                *map(dict, hooks),
            ],
            log_processor=dict(by_epoch=self.by_epoch),
            randomness=dict(seed=self.seed),
            experiment_name=f'resumable{os.getpid()}_{next(_NAMES)}',
        )
        with mock.patch('mmengine.runner.runner.collect_env', dict), _own_log_folder(folder):
            return Runner(model, str(folder), **{**defaults, **arguments})

    def train(self, folder, hooks=(), at=None, **arguments):
        """`at` has what to call at each (moment, count). Returns what the run has produced."""
        runner = self.build(folder, hooks, **arguments)
        with mock.patch.multiple(Moments, counts=Counter(), actions=at or {}), _ending_workers():
            runner.train()
            return Result(outcome_of(runner), Moments.counts, runner.seed)

    def _loader(self, dataset, sampler):
        is_persistent = self.persistent and self.workers > 0
        options = dict(batch_size=4, num_workers=self.workers, persistent_workers=is_persistent)
        return dict(dataset=dataset, sampler=dict(type=sampler, shuffle=True), **options)


@dataclass
class Result:
    outcome: dict
    counts: Counter
    seed: int


def outcome_of(runner):
    info = runner.message_hub.runtime_info
    averages = [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]
    best = info.get('best_ckpt') if runner.rank == 0 else None
    best_weights = best and torch.load(best, map_location='cpu', weights_only=False)['state_dict']
    return dict(
        weights=_digest(runner.model.state_dict()),
        ema=_digest(averages[0].state_dict()),
        iteration=runner.iter,
        best_score=info.get('best_score'),
        best_checkpoint=best and (Path(best).name, _digest(best_weights)),
    )


def events_in(folder, *codes, rank=0):
    """Of all the run's processes, in order. A code is a kind, or a kind and an action."""
    files = Path(folder).glob(f'*/mmoom/events_rank{rank}.jsonl')
    events = sorted((one for file in files for one in read_events(file)), key=lambda e: e['time'])
    return [one for one in events if {one['kind'], f'{one["kind"]}/{one["action"]}'} & set(codes)]


@contextmanager
def _ending_workers():
    """Left to the garbage collector, or if it is stuck, each worker takes five seconds to end."""
    iterators, start = weakref.WeakSet(), _MultiProcessingDataLoaderIter.__init__

    def start_and_note(iterator, loader):
        start(iterator, loader)
        iterators.add(iterator)

    with mock.patch.object(_MultiProcessingDataLoaderIter, '__init__', start_and_note):
        try:
            yield
        finally:
            for iterator in list(iterators):
                for worker in iterator._workers:
                    worker.terminate()
                iterator._shutdown_workers()


def _note_save(runner):
    Moments.reach('save')


def _own_log_folder(folder):
    """It is named by the second, and these runs take less."""
    real, number = Runner.setup_env, len(list(Path(folder).glob('2*')))

    def setup_env(runner, env_cfg):
        real(runner, env_cfg)
        numbers = [number]
        if dist.is_initialized():
            dist.broadcast_object_list(numbers)
        runner._timestamp = f'20000101_{numbers[0]:06}'

    return mock.patch.object(Runner, 'setup_env', setup_env)


def _digest(tensors):
    assert all(torch.isfinite(one).all() for one in tensors.values())
    data = b''.join(one.cpu().numpy().tobytes() for one in tensors.values())
    return hashlib.sha256(data).hexdigest()[:16]
