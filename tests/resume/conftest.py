import random

import numpy as np
import pytest
import torch

from tests.support import jobs
from tests.support.resumable import RESUME, Kill


@pytest.fixture
def launch():
    return jobs.launch


@pytest.fixture
def stop_and_resume(tmp_path):
    """Send SIGTERM at each moment in turn, in this process, and return the last run's result."""

    def run(setup, *moments, hooks=(RESUME,), resumed=None):
        for number, moment in enumerate(moments):
            with pytest.raises(SystemExit, match='143'):
                setup.train(tmp_path, hooks, {moment: Kill()}, resume=number > 0)
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(1000 + number)  # a new process has other random numbers
        return (resumed or setup).train(tmp_path, hooks, resume=True)

    return run


@pytest.fixture
def stock(tmp_path_factory):
    return lambda setup: setup.train(tmp_path_factory.mktemp('stock')).outcome
