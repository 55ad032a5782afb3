import importlib
import os
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

def test_a_slow_leak(): pass

@pytest.mark.slow
@pytest.mark.parametrize('model', ['retinanet', 'yolov7', 'oriented_rcnn'])
def test_long(model): pass
"""


@pytest.fixture
def run_tests(tools, monkeypatch):
    monkeypatch.setattr('stacks.ensure', lambda stack: Path(sys.executable))
    return importlib.import_module('run_tests')


@pytest.fixture
def suite(tmp_path):
    (tmp_path / 'pytest.ini').write_text('[pytest]\nmarkers = slow\n')
    (tmp_path / 'test_suite.py').write_text(SUITE)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ('arguments', 'slow_models'),
    [
        (['--stack', 'stable'], {'retinanet', 'yolov7', 'oriented_rcnn'}),
        (['--stack', 'legacy'], {'yolov7', 'oriented_rcnn'}),
        (['--stack', 'latest'], set()),
        (['--stack', 'latest', '-m', 'slow or not slow'], {'retinanet', 'yolov7', 'oriented_rcnn'}),
    ],
)
def test_slow_tests_run_only_where_they_must(run_tests, suite, capfd, arguments, slow_models):
    assert run_tests.main([*arguments, str(suite), '-rp']) == 0
    lines = capfd.readouterr().out.splitlines()
    passed = {line.split('::')[1] for line in lines if line.startswith('PASSED')}
    assert passed == {'test_a_slow_leak', *(f'test_long[{model}]' for model in slow_models)}


@pytest.mark.parametrize(
    ('statuses', 'expected'),
    [
        ((0, 0, 0, 0), 0),
        ((1, 0, 0, 0), 1),
        ((0, 0, 0, 2), 1),
        ((0, -9, 0, 0), 1),
        ((5, 0, 5, 5), 0),
        ((5,) * 4, 1),
    ],
)
def test_any_failure_or_no_test_at_all_fails_the_command(
    run_tests, monkeypatch, statuses, expected
):
    left = list(statuses)
    monkeypatch.setattr('stacks.find_conda', lambda: 'micromamba')
    monkeypatch.setattr('subprocess.call', lambda *_, **__: left.pop(0))
    assert run_tests.main([]) == expected
    assert not left


def test_conda_on_path_decides_the_stacks(run_tests, tmp_path, monkeypatch):
    monkeypatch.setenv('PATH', os.fspath(tmp_path))
    assert [stack.name for stack in run_tests.default_stacks()] == ['source']
    (tmp_path / 'mamba').touch(mode=0o755)
    names = [stack.name for stack in run_tests.default_stacks()]
    assert names == ['stable', 'legacy', 'latest', 'simulated']
