"""mmoom installed by pip, as a wheel and from a git URL, beside the stack's other packages."""

import json
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tools.stacks import ROOT

# Without an index pip fails if it wants another torch, or an mmengine by that name: conda-forge
# records its own as mmengine-lite, as the fork records itself as onedl-mmengine.
OFFLINE = ('--no-index', '--no-build-isolation', '--no-cache-dir')


class Install(NamedTuple):
    python: Path
    site_packages: Path

    def check_it_was_imported(self, run):
        origins = json.loads((run.work_dir / 'origins.json').read_text())
        assert origins.pop('torch') == torch.__file__
        assert 'mmoom.hooks.nan_skip' in origins
        hooks = set(re.findall(r'^\(\w+ *\) (\w+Hook) *$', run.log, re.MULTILINE))
        assert hooks >= {'NaNSkipHook', 'DivergenceHook', 'AutoBatchHook', 'MemoryLeakHook'}
        assert all(self.site_packages in Path(file).parents for file in origins.values())


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(folder):
    """The working tree, uncommitted changes included, as a repository of its own."""
    leave_out = shutil.ignore_patterns('.git', '.stacks', '.*_cache', 'work_dirs', '__pycache__')
    shutil.copytree(ROOT, folder / 'working', ignore=leave_out)
    author = ('-c', 'user.name=test', '-c', 'user.email=test@example.invalid')
    for arguments in ('init', 'add .', 'commit --no-gpg-sign -m copy'):
        call('git', *author, *arguments.split(), cwd=folder / 'working')
    # A clone lacks what git ignores, such as an egg-info whose file list would hide an omission.
    call('git', 'clone', 'working', 'source', cwd=folder)
    return folder / 'source'


@pytest.fixture(scope='module', params=['wheel', 'git'])
def install(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = committed_copy(folder)
    venv.create(folder / 'env', symlinks=True)
    python = folder / 'env' / 'bin' / 'python'
    (site_packages,) = (folder / 'env' / 'lib').glob('*/site-packages')
    # This lends the stack's packages but not its .pth files, so not its editable mmoom.
    (site_packages / 'stack.pth').write_text(
        '\n'.join(path for path in sys.path if Path(path).name == 'site-packages')
    )
    assert subprocess.run(
        [python, '-c', 'import mmoom'], cwd=folder, capture_output=True
    ).returncode

    requirement = f'git+{source.as_uri()}'
    if request.param == 'wheel':
        call(sys.executable, '-m', 'pip', 'wheel', '--no-deps', *OFFLINE, source, cwd=folder)
        (requirement,) = folder.glob('mmoom-*-py3-none-any.whl')
    call(python, '-m', 'pip', 'install', *OFFLINE, requirement, cwd=folder)
    shutil.rmtree(source)
    return Install(python, site_packages)
