"""The two runs that every way of installing mmoom must pass."""

import math
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import torch

from tests.end_to_end.launch import BCCD, PREFIXED_HOOKS, launch, one_epoch, voc_loader
from tests.support.runs import assert_same
from tools.demokit.shapes import COLOURS, draw_set

# Of what a stock step takes. Recomputing needs about a third, so both outcomes have a wide margin.
_ALLOWED_SHARE = 0.7
# glibc otherwise keeps freed tensors in its heap, where the next step finds them despite the cap.
_RETURN_FREED_MEMORY = dict(MALLOC_MMAP_THRESHOLD_='65536')


class FaultySet(NamedTuple):
    loader: dict
    faulty: set

    @classmethod
    def bccd(cls):
        if not BCCD.is_dir():
            pytest.skip('the BCCD set is not beside the checkout')
        loader = voc_loader(BCCD, 'trainval', ('RBC', 'WBC', 'Platelets'), batch=4, side=128)
        return cls(loader, {'BloodImage_00338.jpg', 'BloodImage_00343.jpg'})

    @classmethod
    def drawn(cls, folder):
        draw_set(folder, train=16, val=0)
        path = folder / 'Annotations' / 'train_005.xml'
        annotation = ElementTree.parse(path)
        for corner in annotation.find('object/bndbox'):
            corner.text = '100'
        annotation.write(path)
        return cls(voc_loader(folder, 'train', COLOURS, batch=4, side=128), {'train_005.jpg'})

    def check_retinanet_trains_through_it(self, work_dir, python=sys.executable):
        config = one_epoch('retinanet', self.loader, PREFIXED_HOOKS)
        run = launch(config, work_dir, python=python).succeeded()

        checkpoint = run.checkpoint
        assert all(torch.isfinite(value).all() for value in checkpoint['state_dict'].values())
        assert checkpoint['optimizer']['state'], 'no step was taken'
        means = [row for row in run.scalars if 'loss' in row]
        assert len(means) == checkpoint['meta']['iter']
        assert all(math.isfinite(value) for row in means for value in row.values())

        skips = run.events('non_finite', 'skip')
        blamed = {Path(s['file']).name for skip in skips for s in skip['samples'] if s['flaws']}
        assert blamed == self.faulty
        assert len(skips) == len(self.faulty)
        assert all(name in run.log for name in self.faulty)
        return run


class DataLimit:
    """An RLIMIT_DATA for RTMDet, derived from a stock run without one."""

    def __init__(self, folder):
        if sys.platform != 'linux':
            pytest.skip('RLIMIT_DATA covers mapped memory only on Linux')
        draw_set(folder / 'shapes', train=24, val=0)
        self._loader = voc_loader(folder / 'shapes', 'train', COLOURS, batch=8, side=320)
        self.room = None
        self.uncapped = self.train([], folder / 'uncapped').succeeded()
        self.room = int(_ALLOWED_SHARE * int((self.uncapped.work_dir / 'step_bytes').read_text()))

    def train(self, hooks, work_dir, python=sys.executable):
        cap = dict(type='DataLimitHook', room=self.room)
        config = one_epoch('rtmdet', self._loader, [*hooks, cap])
        return launch(config, work_dir, python=python, environment=_RETURN_FREED_MEMORY)

    def check_rtmdet_finishes_with_the_same_weights(self, work_dir, python=sys.executable):
        run = self.train(PREFIXED_HOOKS, work_dir, python).succeeded()
        rescues = run.events('oom', 'recompute')
        assert rescues and all(rescue['exact'] for rescue in rescues)
        assert_same(run.checkpoint['state_dict'], self.uncapped.checkpoint['state_dict'])
        return run
