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


@pytest.mark.slow
def test_every_steps_verdict_and_output_reach_the_file(check_gpu, monkeypatch, tmp_path):
    def step(title, code):
        return check_gpu.Step(title, ['-c', code])

    stages = [
        [step('Good', 'print("# fine")'), step('Bad', 'raise KeyError("boom")')],
        [step('Stuck', 'import time; print("so far"); time.sleep(600)')],
    ]
    monkeypatch.setattr(check_gpu, 'first_stages', lambda *_: stages[:1])
    monkeypatch.setattr(check_gpu, 'later_stages', lambda *_: stages[1:])
    assert check_gpu.main(['--output', str(tmp_path / 'out.md'), '--minutes', '0.1']) == 1
    text = (tmp_path / 'out.md').read_text()
    for words in ('Card 9000', 'Good: passed', 'Bad: FAILED', 'Stuck: OUT OF TIME', 'boom'):
        assert words in text
    assert '\n    # fine\n' in text and '\n    so far\n' in text


def test_a_row_is_in_the_file_while_its_step_still_runs(check_gpu, monkeypatch, tmp_path):
    path = tmp_path / 'out.md'
    code = (
        'import pathlib, time; print("first row")\n'
        f'while "first row" not in pathlib.Path({str(path)!r}).read_text(): time.sleep(0.05)'
    )
    monkeypatch.setattr(check_gpu, 'first_stages', lambda _: [[check_gpu.Step('A', ['-c', code])]])
    assert check_gpu.main(['--output', str(path), '--quick', '--minutes', '1']) == 0


@pytest.mark.slow
def test_a_hang_or_a_machine_without_two_ranks_holds_up_no_other_step(
    check_gpu, monkeypatch, tmp_path
):
    step = check_gpu.Step
    first = [
        [step('Stuck', ['-c', 'import time; time.sleep(600)'], ends_by=0)],
        [step('Ranks', ['-c', 'raise SystemExit(77)'])],
    ]
    later = [[step('On ranks', ['-c', ''], needs='Ranks'), step('Alone', ['-c', ''])]]
    monkeypatch.setattr(check_gpu, 'first_stages', lambda *_: first)
    monkeypatch.setattr(check_gpu, 'later_stages', lambda *_: later)
    assert check_gpu.main(['--output', str(tmp_path / 'out.md')]) == 1
    text = (tmp_path / 'out.md').read_text()
    for words in ('Stuck: OUT OF', 'Ranks: COULD NOT', 'On ranks: COULD NOT', 'Alone: passed'):
        assert words in text


def test_on_a_card_the_first_stages_end_within_four_minutes(check_gpu):
    steps = [step for [step] in check_gpu.first_stages('cuda')]
    assert [step.arguments[-1] for step in steps] == ['healthy', 'rescues', 'ranks']
    assert max(step.ends_by for step in steps) + check_gpu._SECONDS_TO_FINISH <= 240


def test_a_machine_without_a_gpu_is_told_so_at_once(check_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check_gpu, '_MACHINE', 'raise SystemExit("no CUDA")')
    assert check_gpu.main(['--output', str(tmp_path / 'out.md')]) == 2
    assert 'needs torch with a GPU' in capsys.readouterr().err


def test_a_folder_without_wheels_is_named(check_gpu, tmp_path):
    with pytest.raises(FileNotFoundError, match='has no wheels'):
        check_gpu.main(['--wheels', str(tmp_path)])
