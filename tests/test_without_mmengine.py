"""pip installs no mmengine with mmoom, so all that needs none must work without it."""

import subprocess
import sys

import pytest

from mmoom.cli import main
from tests.commands.report.sample_run import write_eventful_run
from tests.diagnose.cases import FULL
from tools.stacks import ROOT, one_thread_environ

# None in sys.modules makes an import fail. OpenCV and the others come only with mmengine.
SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(['mmengine', 'cv2', 'yaml', 'addict', 'termcolor', 'yapf']))
import torch
import mmoom
from mmoom.cli import main

model = torch.nn.Linear(2, 1)
guard = mmoom.Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
before = model.weight.clone()
for value in (1.0, float('nan')):
    guard.step(lambda batch: model(batch).mean(), torch.full((2, 2), value))
assert torch.equal(model.weight, before - 0.1)

assert main(['explain', sys.argv[1] + '/error.txt']) == main(['report', sys.argv[1]]) == 0
assert [main([command, 'file']) for command in ('check', 'fit', 'replay')] == [2, 2, 2]
assert not hasattr(mmoom, 'no_such_name')
from mmoom import NaNSkipHook
"""


@pytest.mark.only_on('cpu', reason='its process trains on the CPU')
def test_plain_pytorch_works_and_the_rest_says_what_to_install(tmp_path):
    write_eventful_run(tmp_path)
    (tmp_path / 'error.txt').write_text(FULL)
    command = [sys.executable, '-c', SCRIPT, tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env=one_thread_environ(), capture_output=True, text=True
    )
    assert 'ImportError: mmoom.NaNSkipHook needs mmengine' in done.stderr.splitlines()[-1]
    assert done.stderr.count('`pip install -U mmengine`') == 4
    assert 'batch-too-large' in done.stdout and (tmp_path / 'mmoom_report.html').exists()


def test_an_mmengine_that_is_too_old_is_named(monkeypatch, capsys):
    monkeypatch.setattr('mmengine.__version__', '0.7.2')
    assert main(['fit', 'config.py']) == 2
    assert 'needs mmengine 0.7.3 or later, not 0.7.2' in capsys.readouterr().err
