import os
import subprocess
import sys

import pytest


@pytest.fixture
def launch(tools, tmp_path):
    (tmp_path / 'mmtoy').mkdir()
    (tmp_path / 'mmtoy' / '__init__.py').touch()
    return lambda *arguments: subprocess.run(
        [sys.executable, tools / 'train.py', *arguments],
        env={**os.environ, 'PYTHONPATH': str(tmp_path)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize('folder', ['mmtoy/.mim/tools', 'tools'], ids=['wheel', 'checkout'])
def test_the_toolboxs_script_gets_the_arguments_and_sets_the_status(launch, tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / 'train.py').write_text('import sys; print(sys.argv[1:]); sys.exit(7)')
    arguments = ['my config.py', '--cfg-options', 'a=[1, 2]', '--help']
    done = launch('--toolbox', 'mmtoy', *arguments)
    assert (done.returncode, done.stdout.strip()) == (7, str(arguments))


@pytest.mark.parametrize(
    ('toolbox', 'reason'), [('mmtoy', 'ships no tools/train.py'), ('mmnone', 'is not installed')]
)
def test_a_toolbox_that_cannot_train_is_named(launch, toolbox, reason):
    done = launch('--toolbox', toolbox, 'config.py')
    assert done.returncode == 1
    assert done.stderr.startswith(toolbox) and reason in done.stderr
