import gc
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

from tests.support import card, devices, markers
from tools.stacks import DEVICE_VARIABLE, DEVICES, ROOT, device_environ, one_thread_environ

pytest.register_assert_rewrite('tests.support.contract')
settings.register_profile('seeded', derandomize=True, deadline=None, database=None)
settings.load_profile('seeded')


def pytest_addoption(parser):
    parser.addoption('--device', choices=DEVICES, default=devices.name(), help='where models run')


def pytest_configure(config):
    os.environ[DEVICE_VARIABLE] = config.getoption('device')
    try:
        devices.set_up()
    except RuntimeError as error:
        raise pytest.UsageError(str(error)) from error
    if devices.name() == 'cuda' and not torch.cuda.is_available():
        raise pytest.UsageError(f'--device cuda: torch {torch.__version__} finds no GPU.')


def pytest_report_header():
    return f'device: {devices.description()}, torch {torch.__version__}'


def pytest_itemcollected(item):
    markers.add_to(item)


def pytest_collection_modifyitems(items):
    for item in items:
        for marker in item.iter_markers('only_on'):
            if devices.name() not in marker.args:
                item.add_marker(pytest.mark.skip(reason=marker.kwargs['reason']))
        if item.get_closest_marker('whole_card') and 'PYTEST_XDIST_WORKER' in os.environ:
            item.add_marker(pytest.mark.skip(reason='it fills the GPU, so run it alone with -n0'))


@pytest.fixture(autouse=True)
def without_earlier_tests_memory():
    """Their tensors and workers would vanish in the middle of a test that measures memory."""
    from mmengine.logging import MessageHub
    from mmengine.visualization import Visualizer

    for kind in (MessageHub, Visualizer):  # mmengine keeps every run's
        kind._instance_dict.clear()
    gc.collect()
    gc.freeze()  # so that the hooks' own collections pass over all that was imported
    torch.cuda.empty_cache()


@pytest.fixture
def tensors_on_device():
    """New tensors and modules are on the tests' device, as after `torch.set_default_device`."""
    with devices.as_default():
        yield


@pytest.fixture
def slow_copies():
    with card.slow_copies() as timeline:
        yield timeline


@pytest.fixture
def without_offloading(monkeypatch):
    """The plans of a device that shares the host's memory, so that blocks must be recomputed."""
    monkeypatch.setattr('mmoom.oom.exact_plans.is_apart_from_host', lambda _: False)


@pytest.fixture
def train(tmp_path):
    """`support.runs.train`, with a new work folder for each call."""
    from tests.support import runs

    def call(*args, **kwargs):
        kwargs.setdefault('work_dir', tmp_path / f'run{len(list(tmp_path.iterdir()))}')
        return runs.train(*args, **kwargs)

    return call


@pytest.fixture
def in_own_process():
    """Returns the exit status and the events of a script that trains in `sys.argv[1]`."""
    from mmoom.events.file import read_events

    def run(script, folder):
        # With two threads, conda's torch 2.1 can hang in the toy's backward.
        environ = {**one_thread_environ(), **device_environ(devices.name())}
        status = subprocess.call([sys.executable, '-c', script, folder], cwd=ROOT, env=environ)
        [file] = folder.glob('*/mmoom/events*')
        return status, list(read_events(file))

    return run
