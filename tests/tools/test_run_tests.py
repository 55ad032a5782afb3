import importlib
import os
import re
import sys
from pathlib import Path

import pytest

SUITE = """
import os
import pytest

ON_THE_CPU = os.environ['MMOOM_TEST_DEVICE'] == 'cpu'

def test_plain(): pass

@pytest.mark.slow
@pytest.mark.xdist_group('long')
def test_long(): pass

@pytest.mark.slow
@pytest.mark.skipif(ON_THE_CPU, reason='')
def test_long_on_cuda(): pass

@pytest.mark.parametrize('case', range(8))
@pytest.mark.parametrize('model', ['toy', 'detr', 'yolox'])
def test_many(model, case): pass
"""


@pytest.fixture
def run_tests(tools, monkeypatch):
    monkeypatch.setattr('stacks.ensure', lambda stack: Path(sys.executable))
    return importlib.import_module('run_tests')


@pytest.fixture
def passed_on(run_tests, tmp_path, capfd):
    """The tests that pass on each stack, of a suite with one folder of text tests."""
    (tmp_path / 'pytest.ini').write_text('[pytest]\nmarkers = slow\n')
    (tmp_path / 'tests' / 'diagnose').mkdir(parents=True)
    (tmp_path / 'tests' / 'test_suite.py').write_text(SUITE)
    (tmp_path / 'tests' / 'diagnose' / 'test_words.py').write_text('def test_text(): pass')

    def run(*arguments):
        assert run_tests.main([*arguments, str(tmp_path), '-rp']) == 0
        outputs = capfd.readouterr().out.split('Testing on')[1:]
        return [set(re.findall(r'PASSED .*::([^@\s]+)', output)) for output in outputs]

    return run


@pytest.mark.slow
def test_a_later_stack_runs_what_has_not_run_and_repeats_only_its_share(passed_on):
    stable, simulated, oldest = passed_on('--stack=stable', '--stack=simulated', '--stack=oldest')
    many = {name for name in stable if 'many' in name}
    assert len(many) == 24 and stable - many == {'test_plain', 'test_long', 'test_text'}
    assert simulated - many == {'test_plain', 'test_long_on_cuda'}
    models, cases = zip(*(name[:-1].split('[')[1].split('-') for name in simulated & many))
    assert ''.join(sorted(cases)) in ('036', '147', '25') and len(set(models)) == len(cases)
    assert oldest - many == {'test_plain', 'test_text'} and len(oldest & many) == 2


@pytest.mark.slow
def test_everything_can_run_everywhere(passed_on):
    stable, latest = passed_on('--stack=stable', '--stack=latest', '--everything')
    assert stable == latest and len(latest) == 27


@pytest.mark.parametrize(
    ('statuses', 'expected'),
    [
        ((0,) * 6, 0),
        ((1, 0, 0, 0, 0, 0), 1),
        ((0, 0, 0, 0, 0, 2), 1),
        ((0, -9, 0, 0, 0, 0), 1),
        ((5, 0, 5, 5, 5, 5), 0),
        ((5,) * 6, 1),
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
    assert names == ['stable', 'legacy', 'latest', 'simulated', 'oldest', 'fork']
