"""Validation sets whose files can go bad, and what each rank does with one."""

import numpy as np
import torch.distributed as dist
from mmengine.evaluator import BaseMetric
from PIL import Image

from mmoom import TrainingStopped
from tests.support import distributed
from tests.support.data import Rectangles, file_name

HOOK = dict(type='NaNSkipHook')


class OnDisk(Rectangles):
    """Each sample also reads a file."""

    def __init__(self, folder, length, **more):
        super().__init__(length, 16, **more)
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.damage()

    def damage(self, *bad):
        for index in range(self.length):
            Image.new('L', (1, 1)).save(self.folder / file_name(index))
        for index in bad:
            (self.folder / file_name(index)).write_bytes(b'cut')

    def __getitem__(self, index):
        np.array(Image.open(self.folder / file_name(index)))
        return super().__getitem__(index)


class Seen(BaseMetric):
    """Its score is the next of `scores`, and `seen` has each validation's samples."""

    default_prefix = 'test'

    def __init__(self, scores=(0,) * 9, per_batch=False):
        super().__init__()
        self.scores, self.per_batch, self.seen = iter(scores), per_batch, []

    def process(self, data_batch, data_samples):
        ids = [sample['img_id'] for sample in data_samples]
        self.results += [ids] if self.per_batch else [[one] for one in ids]

    def compute_metrics(self, results):
        self.seen.append([one for ids in results for one in ids])
        return dict(acc=next(self.scores))


def loader(dataset, round_up=True, **more):
    sampler = dict(type='DefaultSampler', shuffle=False, round_up=round_up)
    return dict(dataset=dataset, batch_size=2, sampler=sampler, **more)


def validation(dataset, *metrics, **more):
    return dict(val_dataloader=loader(dataset, **more), val_evaluator=list(metrics), val_cfg={})


def scored_on_ranks(folder, length, bad, per_batch=False, round_up=True):
    dataset, metric = OnDisk(folder / f'rank{dist.get_rank()}', length), Seen(per_batch=per_batch)
    dataset.damage(*bad)
    metric.collect_dir = str(folder / 'collected')
    given = validation(dataset, metric, round_up=round_up)
    try:
        distributed.train(folder, 'toy', [HOOK], iters=1, **given)
    except TrainingStopped as error:
        return str(error)
    return metric.seen
