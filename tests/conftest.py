import collections
import collections.abc
import gc
import os

import pytest
import torch
from hypothesis import settings
from mmengine.logging import MessageHub
from mmengine.visualization import Visualizer

# mmrotate 1.0.0rc1 imports this name, which Python 3.10 removed.
collections.Sequence = collections.abc.Sequence
# mmengine 0.10 can't read its own checkpoints on torch 2.6 or later without it.
os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
torch.set_num_threads(1)

settings.register_profile('seeded', derandomize=True, deadline=None, database=None)
settings.load_profile('seeded')


@pytest.fixture(autouse=True)
def without_earlier_tests_memory():
    """Their tensors and workers would vanish in the middle of a test that measures memory."""
    for kind in (MessageHub, Visualizer):  # mmengine keeps every run's
        kind._instance_dict.clear()
    gc.collect()
    gc.freeze()  # so that the hooks' own collections pass over all that was imported


@pytest.fixture
def train(tmp_path):
    """`support.runs.train`, with a new work folder for each call."""
    from tests.support import runs

    def call(*args, **kwargs):
        kwargs.setdefault('work_dir', tmp_path / f'run{len(list(tmp_path.iterdir()))}')
        return runs.train(*args, **kwargs)

    return call
