import importlib
import sys

import pytest


@pytest.fixture
def check_gpu(tools, monkeypatch):
    module = importlib.import_module('check_gpu')
    monkeypatch.setattr('stacks.python_for', lambda device: sys.executable)
    monkeypatch.setattr('stacks.device_environ', lambda *_: {})
    monkeypatch.setattr(module, '_MACHINE', 'print("Card 9000")')
    return module


def test_every_steps_verdict_and_output_reach_the_file(check_gpu, monkeypatch, tmp_path):
    def step(title, code):
        return check_gpu.Step(title, ['-c', code])

    stages = [
        [step('Good', 'print("# fine")'), step('Bad', 'raise KeyError("boom")')],
        [step('Stuck', 'import time; print("so far"); time.sleep(600)')],
    ]
    monkeypatch.setattr(check_gpu, 'stages', lambda *_: stages)
    assert check_gpu.main(['--output', str(tmp_path / 'out.md'), '--minutes', '0.1']) == 1
    text = (tmp_path / 'out.md').read_text()
    for words in ('Card 9000', 'Good: passed', 'Bad: FAILED', 'Stuck: OUT OF TIME', 'boom'):
        assert words in text
    assert '\n    # fine\n' in text and '\n    so far\n' in text


def test_a_machine_without_a_gpu_is_told_so_at_once(check_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check_gpu, '_MACHINE', 'raise SystemExit("no CUDA")')
    assert check_gpu.main(['--output', str(tmp_path / 'out.md')]) == 2
    assert 'needs torch with a GPU' in capsys.readouterr().err


def test_a_folder_without_wheels_is_named(check_gpu, tmp_path):
    with pytest.raises(FileNotFoundError, match='has no wheels'):
        check_gpu.main(['--wheels', str(tmp_path)])
