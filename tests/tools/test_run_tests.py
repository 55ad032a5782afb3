import importlib
import os
import re
import sys
from pathlib import Path

import pytest

SUITE = """
import os
import pytest

needs_cuda = pytest.mark.skipif(os.environ['MMOOM_TEST_DEVICE'] == 'cpu', reason='')

def test_plain(): pass

@pytest.mark.device
def test_device(): pass

@needs_cuda
def test_cuda(): pass

@pytest.mark.ranks
@pytest.mark.xdist_group('ranks')
@pytest.mark.parametrize('size', [pytest.param(2, marks=pytest.mark.quick), 3])
def test_ranks(size): pass

@pytest.mark.slow
@needs_cuda
def test_long_on_cuda(): pass
"""
QUICK = {'test_plain', 'test_device', 'test_ranks[2]'}


@pytest.fixture
def run_tests(tools, tmp_path, monkeypatch):
    monkeypatch.setattr('stacks.ensure', lambda stack: Path(sys.executable))
    monkeypatch.setattr('run_tests.ALREADY_RUN', tmp_path / 'already_run.txt')
    return importlib.import_module('run_tests')


@pytest.fixture
def passed_on(run_tests, tmp_path, monkeypatch, capfd):
    """The tests of SUITE that pass on each stack."""
    monkeypatch.setattr('stacks.find_conda', lambda: 'micromamba')
    (tmp_path / 'pytest.ini').write_text('[pytest]')
    (tmp_path / 'test_suite.py').write_text(SUITE)

    def run(*arguments):
        assert run_tests.main([*arguments, str(tmp_path), '-rp']) == 0
        outputs = capfd.readouterr().out.split('Testing on')[1:]
        return [set(re.findall(r'PASSED .*::([^@\s]+)', output)) for output in outputs]

    return run


@pytest.mark.slow
def test_the_rest_loses_no_test_and_repeats_none_on_its_stack(passed_on):
    assert passed_on() == [QUICK, {'test_cuda'}]
    stable, simulated, oldest = passed_on(
        '--rest', '--stack=stable', '--stack=simulated', '--stack=oldest'
    )
    assert stable == {'test_ranks[3]'}
    assert simulated == {'test_device', 'test_long_on_cuda'}
    assert oldest == QUICK | {'test_ranks[3]'}  # its DDP differs
    assert passed_on('--stack=stable', '-n0') == [QUICK | stable], 'only --rest remembers'


@pytest.mark.slow
def test_everything_that_the_user_selects_can_run_everywhere(passed_on):
    stacks = ('--stack=stable', '--stack=fork')
    stable, fork = passed_on(*stacks, '--everything', '-m', 'not device', '-n0')
    assert stable == fork == {'test_plain', 'test_ranks[2]', 'test_ranks[3]'}


@pytest.mark.parametrize(
    ('statuses', 'expected'),
    [
        ((0,) * 9, 0),
        ((1, *[0] * 8), 1),
        ((*[0] * 8, 2), 1),
        ((0, -9, *[0] * 7), 1),
        ((5, 0, *[5] * 7), 0),
        ((5,) * 9, 1),
    ],
)
def test_any_failure_or_no_test_at_all_fails_the_command(
    run_tests, monkeypatch, statuses, expected
):
    left = list(statuses)
    monkeypatch.setattr('stacks.find_conda', lambda: 'micromamba')
    monkeypatch.setattr('subprocess.call', lambda *_, **__: left.pop(0))
    assert run_tests.main(['--all']) == expected
    assert not left


def test_conda_on_path_decides_the_stacks(run_tests, tmp_path, monkeypatch):
    monkeypatch.setenv('PATH', os.fspath(tmp_path))

    def names(is_quick):
        return list(map(run_tests.label_of, run_tests.default_stacks(is_quick)))

    assert names(True) == names(False) == ['source']
    (tmp_path / 'mamba').touch(mode=0o755)
    assert names(True) == ['stable', 'simulated']
    assert names(False) == [
        'stable',
        'legacy',
        'latest',
        'simulated',
        'oldest',
        'fork',
        'mmagic',
        'trainers',
        'trainers-simulated',
    ]
