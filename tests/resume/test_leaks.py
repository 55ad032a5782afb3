"""A leak is outlived."""

import subprocess
import sys
from unittest import mock

import pytest

from tests.leaks.stand_ins import MIB, ScriptedGauges
from tests.support import devices
from tests.support.resumable import RESUME, Moments, Setup, events_in
from tools.stacks import ROOT, device_environ, one_thread_environ

HOOKS = [dict(type='MemoryLeakHook'), RESUME]
SETUP = Setup(epochs=1, batches=260)
SCRIPT = """
import resource, sys
from dataclasses import replace
from pathlib import Path
import torch
from tests.support import devices
from tests.support.resumable import Net, Setup

class Leaky(Net):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, **arguments):
        if not self.history and devices.name() == 'cpu':
            used = int(Path('/proc/self/status').read_text().split('VmData:')[1].split()[0]) * 1024
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (used + 440 * 2**20, hard))
        self.history.append(torch.ones(2**19, device=devices.device()))
        return super().forward(**arguments)

if devices.name() != 'cpu':
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(440 * 2**20 / total)
hooks = [dict(type='MemoryLeakHook'), dict(type='ResumeHook')]
print(Setup(epochs=1, batches=260, model=Leaky).train(sys.argv[1], hooks).outcome)
"""


@pytest.mark.process
@pytest.mark.device
@pytest.mark.quick
@pytest.mark.skipif(sys.platform != 'linux', reason='it reads /proc')
def test_a_script_restarts_itself_and_ends_as_the_stock_run(tmp_path, stock):
    (script := tmp_path / 'train.py').write_text(SCRIPT)
    environ = {**one_thread_environ(), **device_environ(devices.name(), ROOT)}
    ran = subprocess.run(
        [sys.executable, script, tmp_path], env=environ, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.splitlines()[-1] == str(stock(SETUP))
    assert [event['restarts'] for event in events_in(tmp_path, 'leak/restart')] == [1]
    assert events_in(tmp_path, 'leak/report')[0]['holder'] == 'model.history'


@pytest.fixture
def leaking(monkeypatch):
    """Memory runs out at step 100 of each process."""

    class Gauges(ScriptedGauges):
        iteration = property(lambda _: Moments.counts['step'], lambda *_: None)
        note_device_peak = mock.Mock()

    gauges = Gauges(400 * MIB, workers=lambda step: step * 4 * MIB)
    monkeypatch.setattr('mmoom.leaks.watch.Gauges', lambda *_: gauges)
    monkeypatch.setattr('os.execve', mock.Mock(side_effect=AssertionError('it restarted')))
    return Setup(epochs=1, batches=110)


def as_first_run(monkeypatch, **environ):
    start = 'mmoom.integrations.mmengine.resume.start._RUNS_IN_THIS_PROCESS'
    monkeypatch.setattr(start, iter([0]))
    monkeypatch.setattr(sys.modules['__main__'], '__file__', __file__, raising=False)
    for name, value in environ.items():
        monkeypatch.setenv(f'TORCHELASTIC_{name}', value)


def test_under_a_launcher_the_process_exits_to_be_restarted(tmp_path, monkeypatch, leaking, stock):
    as_first_run(monkeypatch, RUN_ID='job', MAX_RESTARTS='1')
    with pytest.raises(SystemExit, match='75'):
        leaking.train(tmp_path, HOOKS)
    as_first_run(monkeypatch, RESTART_COUNT='1')
    assert leaking.train(tmp_path, HOOKS).outcome == stock(leaking)


@pytest.mark.parametrize('obstacle', ['as a script', '--max_restarts', 'max_restarts=0'])
def test_a_process_that_must_not_restart_saves_and_goes_on(
    tmp_path, monkeypatch, leaking, obstacle
):
    spent = dict(RUN_ID='job', MAX_RESTARTS='0') if obstacle == '--max_restarts' else {}
    as_first_run(monkeypatch, **spent)
    if obstacle == 'as a script':
        monkeypatch.setattr(sys, 'ps1', '>>> ', raising=False)
    hook = dict(RESUME, max_restarts=0) if obstacle == 'max_restarts=0' else RESUME
    assert leaking.train(tmp_path, [HOOKS[0], hook]).counts['step'] == 110
    [event] = events_in(tmp_path, 'leak/checkpoint', 'leak/restart')
    assert obstacle in event['message']
