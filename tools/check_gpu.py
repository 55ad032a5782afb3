"""Run the tests, the demo and the benchmarks on this machine's GPU, and write one file of results.

Start it with the Python that has your torch. docs/gpu.md says what else it needs.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import stacks

_MACHINE = """
import platform, mmdet.models, mmengine, torch
card = torch.cuda.get_device_properties(0)
print(f'{card.name}, {card.total_memory / 2**30:.0f} GiB, {torch.cuda.device_count()} visible')
print('Python', platform.python_version())
for package in (torch, mmengine, mmdet):
    print(package.__name__, package.__version__)
if torch.version.cuda:
    print(f'CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}')
    print('NCCL', '.'.join(map(str, torch.cuda.nccl.version())))
"""
_PYTEST = ['-m', 'pytest', '-q', '-W', 'ignore', '--tb=short', '--show-capture=no', '-rfEs']
_MOST_CHARACTERS = 60_000
_SECONDS_TO_FINISH = 12


class Step(NamedTuple):
    title: str
    arguments: Sequence[object]


class Result(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str

    def __str__(self) -> str:
        return f'{self.title}: {self.verdict} ({self.seconds:.0f} s)'


def stages(device: str, scratch: Path, voc_folder: Path | None) -> list[list[Step]]:
    """The steps of a stage run side by side. What times or fills the GPU has it alone."""
    workers = max(2, min(12, (os.cpu_count() or 1) - 4))
    pytest = [*_PYTEST, '--device', device, '-p', 'no:cacheprovider']
    quick = [*pytest, '-m', 'not (slow and process)', '--dist', 'worksteal']
    demo = ['tools/demo.py', '--device', device, '--epochs', 3, '--reference']
    cost = ['gpu', '--pairs', 30] if device == 'cuda' else ['control', '--pairs', 4]
    return [
        [Step('Cost of a healthy step', ['-m', 'benchmarks.cost', *cost])],
        [Step('Memory limits', ['-m', 'benchmarks.gpu_memory'])],
        [Step('Tests that fill the card', [*pytest, 'tests/cuda', '-m', 'whole_card'])],
        [Step('Tests on several ranks', [*quick, 'tests/distributed', '-n', -(-workers // 3)])],
        [
            Step('Tests on one rank', [*quick, '--ignore=tests/distributed', '-n', workers]),
            Step('Demo', [*demo, '--work-dir', scratch / 'demo', *filter(None, [voc_folder])]),
        ],
    ]


def run(step: Step, python: Path, environment: Mapping[str, str], deadline: float) -> Result:
    start = time.monotonic()
    with tempfile.TemporaryFile('w+', encoding='utf-8', errors='replace') as output:
        process = subprocess.Popen(
            [python, '-W', 'ignore', *map(str, step.arguments)],
            cwd=stacks.ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = 'FAILED' if process.wait(max(0, deadline - start)) else 'passed'
        except subprocess.TimeoutExpired:
            verdict = 'OUT OF TIME'
            process.send_signal(signal.SIGINT)  # pytest then lists what has failed so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_FINISH)
        finally:
            with suppress(ProcessLookupError):  # its ranks and workers must not keep the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        result = Result(step.title, verdict, time.monotonic() - start, output.read())
    print(result, flush=True)
    return result


def as_markdown(results: Sequence[Result]) -> str:
    lines = ['# mmoom on a GPU', '', *(f'- {result}' for result in results)]
    for result in results:
        output = result.output[-_MOST_CHARACTERS:].rstrip().splitlines()
        lines += ['', f'## {result.title}', '', *(f'    {line}' for line in output)]
    return '\n'.join(lines) + '\n'


def install(python: Path, wheels: Path, folder: Path) -> None:
    files = sorted(wheels.glob('*.whl'))
    if not files:
        raise FileNotFoundError(f'{wheels} has no wheels. Get them with --download.')
    options = ['--quiet', '--no-index', '--no-deps', '--no-compile', '--target', folder]
    subprocess.run([python, '-m', 'pip', 'install', *options, *files], check=True)


def check(args: Namespace, scratch: Path) -> int:
    python = stacks.python_for(args.device)
    deadline = time.monotonic() + 60 * args.minutes
    packages = []
    if args.wheels:
        packages.append(scratch / 'packages')
        install(python, args.wheels, packages[0])
    environment = {**stacks.one_thread_environ(), **stacks.device_environ(args.device, *packages)}
    # Many images have no compiled Python files, and then each process takes 20 s to import torch.
    environment.update(PYTHONPYCACHEPREFIX=str(scratch / 'compiled'), PYTHONDONTWRITEBYTECODE='')
    environment['PYTHONUNBUFFERED'] = '1'

    results = [run(Step('The machine', ['-c', _MACHINE]), python, environment, deadline)]
    print(results[0].output)
    if results[0].verdict != 'passed':
        print(f'{python} needs torch with a GPU, and mmdet or --wheels.', file=sys.stderr)
        return 2
    args.output.write_text(as_markdown(results), encoding='utf-8')
    for steps in stages(args.device, scratch, args.voc_folder and args.voc_folder.resolve()):
        with ThreadPoolExecutor() as pool:
            results += pool.map(lambda step: run(step, python, environment, deadline), steps)
        args.output.write_text(as_markdown(results), encoding='utf-8')
    print(f'Wrote {args.output}')
    return int(any(result.verdict != 'passed' for result in results))


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--wheels', type=Path, help='a folder of wheels, if mmdet is not installed')
    parser.add_argument('--download', type=Path, help='only download those wheels, to this folder')
    parser.add_argument('--output', type=Path, default=Path('gpu_results.md'))
    parser.add_argument('--voc-folder', type=Path, help="the demo's data; default: drawn shapes")
    parser.add_argument('--minutes', type=float, default=60, help='give up after this long')
    parser.add_argument('--device', choices=('cuda', 'simulated'), default='cuda')
    args = parser.parse_args(argv)
    if args.download:
        download = ['-m', 'pip', 'download', '--no-deps', '--only-binary=:all:', '--dest']
        return subprocess.call(
            [sys.executable, *download, args.download, *stacks.LITE_MMDET.split()]
        )
    with tempfile.TemporaryDirectory(prefix='mmoom_check_') as scratch:
        return check(args, Path(scratch))


if __name__ == '__main__':
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        print(f'check_gpu.py: {error}', file=sys.stderr)
        sys.exit(2)
