"""Build the environments that the demo and the tests run in.

Each lives in ``.stacks/<name>`` and is built once. Only the standard library is used, so
that any Python can start it. ``python3 tools/stacks.py NAME`` prints a stack's interpreter.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STACKS_DIR = ROOT / '.stacks'
DEVICES = ('cpu', 'simulated', 'cuda')
DEVICE_VARIABLE = 'MMOOM_TEST_DEVICE'
# mmdet without compiled operators, for which tests/support/mmcv_ops.py stands in.
LITE_MMDET = (
    'mmengine==0.10.7 mmcv-lite==2.1.0 mmdet==3.3.0 addict yapf platformdirs termcolor '
    'terminaltables pycocotools shapely setuptools==80.9.0'
)


@dataclass(frozen=True)
class Stack:
    """A recipe: conda-forge packages (none means a venv), then one pip call a line.

    A stack `over` another is a venv that borrows all the packages that it doesn't install.
    `tests` is the folder to collect them from, if the stack is only for some.
    """

    name: str
    takes: str
    conda: str
    pip: tuple[str, ...]
    device: str = 'cpu'
    over: Stack | None = None
    tests: str = 'tests'


_CONDA_COMMON = (
    'python=3.10 torchvision pycocotools scipy shapely terminaltables prettytable six tqdm '
    'psutil matplotlib-base pip numpy<2 setuptools<80'
)
_TEST_TOOLS = 'pytest pytest-xdist pytest-timeout hypothesis'
_LINTERS = 'ruff==0.17.8 mypy==2.5.0 types-psutil'
_TORCH = 'torch==2.13.0 psutil setuptools<80 wheel'
# mmengine asks for OpenCV's desktop build, which can't be imported without libGL.
_HEADLESS_OPENCV = '--force-reinstall --no-deps opencv-python-headless==4.10.0.84'

STABLE = Stack(
    'stable',
    'about a minute',
    f'{_CONDA_COMMON} mmcv=2.1.0=cpu* mmdet=3.3.0',
    (
        '--no-deps mmsegmentation==1.2.2 ftfy wcwidth regex',
        '--no-deps mmpretrain==1.2.0 einops importlib_metadata zipp model-index==0.1.11 mat4py '
        'ordered-set markdown rich markdown-it-py mdurl pygments',
        '--no-deps mmpose==1.3.2 json_tricks munkres xtcocotools',
        _TEST_TOOLS,
    ),
)
LEGACY = Stack(
    'legacy',
    'about a minute',
    f'{_CONDA_COMMON} mmcv=2.0.0=cpu*',
    (
        '--no-deps mmengine==0.7.3 yapf==0.40.1 importlib_metadata zipp platformdirs tomli '
        'mmdet==3.0.0 mmyolo==0.6.0 mmrotate==1.0.0rc1 opencv-python-headless==4.10.0.84 e2cnn',
        _TEST_TOOLS,
    ),
)
LATEST = Stack(
    'latest',
    'about two minutes',
    '',
    (f'{_TORCH} mmengine==0.11.0rc3 {_TEST_TOOLS} {_LINTERS}', _HEADLESS_OPENCV),
)
# The oldest versions that the README promises, without toolboxes.
OLDEST = Stack(
    'oldest',
    'about a minute',
    'python=3.8 pytorch=1.13.1=cpu* pip',
    (
        'matplotlib==3.7.0 psutil scipy addict pyyaml rich termcolor yapf==0.40.1 '
        f'opencv-python-headless==4.10.0.84 {_TEST_TOOLS}',
        '--no-deps mmengine==0.7.3',
    ),
)
# The maintained fork, which imports as mmengine, and here hides the other stack's.
FORK = Stack('fork', 'a few seconds', '', ('--no-deps onedl-mmengine==0.10.12',), over=LATEST)
SOURCE = Stack(
    'source',
    'about 20 minutes on two cores, since mmcv is compiled (micromamba, mamba or conda on '
    'PATH would make it one)',
    '',
    (
        f'{_TORCH} mmengine==0.10.7 ninja {_TEST_TOOLS}',
        '--no-build-isolation mmcv==2.1.0',
        'mmdet==3.3.0',
        _HEADLESS_OPENCV,
    ),
)
# conda-forge's torch, since the simulated device needs a build without CUDA.
SIMULATED = Stack(
    'simulated',
    'about two minutes',
    'python=3.12 pytorch=2.13.0=cpu* torchvision scipy matplotlib-base psutil pyyaml rich six '
    'tqdm pip',
    (
        f'--no-deps {LITE_MMDET} opencv-python-headless==4.12.0.88',
        _TEST_TOOLS,
        'accelerate==1.16.0 mlflow-skinny==2.22.5 tensorboard==2.22.0',
    ),
    device='simulated',
)
# For benchmarks. This Composer is the last that runs on the torch of conda-forge's mmcv 2.1.
BENCH = Stack(
    'bench',
    'about two minutes',
    STABLE.conda,
    (
        'composer==0.23.5 lightning==2.6.6 accelerate==1.10.1 huggingface_hub safetensors '
        f'numpy<2 setuptools<80 {_TEST_TOOLS}',
    ),
)
# mmdet imports Transformers if it is there, so these two have stacks of their own.
TRAINERS = Stack(
    'trainers',
    'about a minute',
    '',
    ('transformers==5.27.1 lightning==2.6.6 timm',),
    over=SIMULATED,
    tests='tests/integrations',
)
MMAGIC = Stack(
    'mmagic',
    'about a minute',
    '',
    (
        '--no-deps mmagic==1.2.0 diffusers==0.24.0 transformers==4.36.2 huggingface_hub==0.20.3 '
        'tokenizers==0.15.2 pandas==2.1.4 albumentations==1.3.1 scikit-image==0.22.0 '
        'scikit-learn==1.3.2 lmdb lpips resize-right click safetensors imageio pytz tzdata qudida '
        'joblib threadpoolctl lazy_loader cloudpickle',
    ),
    over=STABLE,
    tests='tests/integrations/mmengine',
)
STACKS = {
    one.name: one
    for one in (STABLE, LEGACY, LATEST, OLDEST, FORK, SOURCE, SIMULATED, BENCH, TRAINERS, MMAGIC)
}


def find_conda() -> str | None:
    return next(filter(None, map(shutil.which, ('micromamba', 'mamba', 'conda'))), None)


def mmdet_stack() -> Stack:
    """The quickest way to mmdet on this machine."""
    return STABLE if find_conda() else SOURCE


def ensure(stack: Stack) -> Path:
    """Return the stack's Python, after building the stack if it is missing or outdated."""
    if stack.over:
        ensure(stack.over)
    prefix = STACKS_DIR / stack.name
    python = prefix / 'bin' / 'python'
    stamp = prefix / 'recipe.txt'
    # The path is part of the recipe, since neither kind of environment can be moved.
    recipe = repr((stack.conda, stack.pip, str(ROOT)))
    if stamp.exists() and stamp.read_text() == recipe:
        return python

    log = STACKS_DIR / f'{stack.name}.log'
    commands = _create_commands(stack, prefix)
    pip_install = [str(python), '-m', 'pip', 'install']
    commands += [pip_install + line.split() for line in stack.pip]
    commands.append([*pip_install, '--no-deps', '--no-build-isolation', '-e', str(ROOT)])

    print(f'Setting up the {stack.name} stack, once. It takes {stack.takes}.', file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    STACKS_DIR.mkdir(exist_ok=True)
    with log.open('w') as output:
        for command in commands:
            if subprocess.call(command, stdout=output, stderr=subprocess.STDOUT, env=environ()):
                tail = log.read_text(errors='replace')[-3000:]
                sys.exit(f'{tail}\nThis failed: {" ".join(command)}\nThe whole log: {log}')
    stamp.write_text(recipe)
    return python


def python_for(device: str, on_cpu: Stack | None = None) -> Path:
    """No stack has a torch for every card and driver, so a real GPU uses the caller's Python."""
    if device == 'cuda':
        return Path(sys.executable)
    return ensure(SIMULATED if device == 'simulated' else on_cpu or mmdet_stack())


def environ() -> dict[str, str]:
    """The caller's environment, less what would mix their packages into a stack."""
    kept = {name: value for name, value in os.environ.items() if name != 'PYTHONPATH'}
    return {**kept, 'PYTHONNOUSERSITE': '1'}


def one_thread_environ() -> dict[str, str]:
    """For processes that run side by side, a core each."""
    return {**environ(), **{f'{pool}_NUM_THREADS': '1' for pool in ('OMP', 'MKL', 'OPENBLAS')}}


def device_environ(device: str, *python_path: object) -> dict[str, str]:
    """The variables that put any Python process on `device`, as it starts."""
    variables = {DEVICE_VARIABLE: device}
    if device == 'cpu':
        variables['CUDA_VISIBLE_DEVICES'] = ''
    else:
        python_path = (ROOT / 'tests' / 'support' / 'startup', ROOT, *python_path)
    if device == 'cuda':  # the caller's Python, with the caller's packages
        python_path += tuple(filter(None, os.environ.get('PYTHONPATH', '').split(os.pathsep)))
        variables['PYTHONNOUSERSITE'] = os.environ.get('PYTHONNOUSERSITE', '')
    return {**variables, 'PYTHONPATH': os.pathsep.join(map(str, python_path))}


def _create_commands(stack: Stack, prefix: Path) -> list[list[str]]:
    if stack.over:
        base = STACKS_DIR / stack.over.name
        packages = sorted(base.glob('lib/python3.*/site-packages'))[-1]
        listing = prefix / packages.relative_to(base) / 'borrowed.pth'
        python = str(base / 'bin' / 'python')
        write = 'import pathlib, sys; pathlib.Path(sys.argv[1]).write_text(sys.argv[2])'
        return [
            [python, '-m', 'venv', '--without-pip', str(prefix)],
            [python, '-c', write, str(listing), str(packages)],
        ]
    if not stack.conda:
        if sys.version_info < (3, 10):
            sys.exit(f'The {stack.name} stack has torch 2.13: run this with Python 3.10 or later.')
        return [[sys.executable, '-m', 'venv', str(prefix)]]
    conda = find_conda()
    if conda is None:
        sys.exit(f'The {stack.name} stack needs micromamba, mamba or conda on PATH.')
    channel = ['--override-channels', '-c', 'conda-forge']
    return [[conda, 'create', '-y', '-p', str(prefix), *channel, *stack.conda.split()]]


if __name__ == '__main__':
    if len(sys.argv) != 2 or sys.argv[1] not in STACKS:
        sys.exit(f'usage: stacks.py {"|".join(STACKS)}')
    print(ensure(STACKS[sys.argv[1]]))
