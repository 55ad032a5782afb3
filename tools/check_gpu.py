"""Run the tests, the demo and the benchmarks on this machine's GPU, and write one file of results.

It starts with what only a card can tell, and updates the file as each result comes.
Start it with the Python that has your torch. docs/gpu.md says what else it needs.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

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
_SECONDS_PER_UPDATE = 1
_TWO_RANKS = 'Two ranks'
_CANNOT_RUN = 'COULD NOT RUN'
# By exit status. Any other is a failure.
_VERDICTS = {0: 'passed', 77: _CANNOT_RUN}


class Step(NamedTuple):
    """`ends_by` is in seconds from the check's start. `needs` names a step that must have run."""

    title: str
    arguments: Sequence[object]
    ends_by: float = math.inf
    needs: str = ''


class Result(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str

    def __str__(self) -> str:
        return f'{self.title}: {self.verdict} ({self.seconds:.0f} s)'


class Report:
    """The file has all that is known so far, since a borrowed machine may go at any time."""

    def __init__(self, path: Path) -> None:
        self.results: dict[str, Result] = {}
        self._path, self._lock = path, threading.Lock()

    def add(self, result: Result) -> None:
        with self._lock:
            self.results[result.title] = result
            partial = self._path.with_name(f'{self._path.name}.partial')
            partial.write_text(as_markdown(list(self.results.values())), encoding='utf-8')
            partial.replace(self._path)


def first_stages(device: str) -> list[list[Step]]:
    """They end within 4 minutes, also if one hangs. A rehearsal is slower, and has no limit."""
    parts = [
        ('Time of a healthy step', 'healthy', 90),
        ('Time of recomputing and offloading', 'rescues', 150),
        (_TWO_RANKS, 'ranks', 240 - _SECONDS_TO_FINISH),
    ]
    return [
        [Step(title, ['-m', 'benchmarks.gpu_times', part], end if device == 'cuda' else math.inf)]
        for title, part, end in parts
    ]


def later_stages(device: str, scratch: Path, voc_folder: Path | None) -> list[list[Step]]:
    """The steps of a stage run side by side. What times or fills the GPU has it alone."""
    workers = max(2, min(12, (os.cpu_count() or 1) - 4))
    pytest = [*_PYTEST, '--device', device, '-p', 'no:cacheprovider']
    quick = [*pytest, '-m', 'not (slow and process)', '--dist', 'worksteal']
    demo = ['tools/demo.py', '--device', device, '--epochs', 3, '--reference']
    cost = ['gpu', '--pairs', 30] if device == 'cuda' else ['control', '--pairs', 4]
    on_ranks = [*quick, 'tests/distributed', '-n', -(-workers // 3)]
    return [
        [Step('Cost of a healthy step in more set-ups', ['-m', 'benchmarks.cost', *cost])],
        [Step('Memory limits', ['-m', 'benchmarks.gpu_memory'])],
        [Step('Tests that fill the card', [*pytest, 'tests/cuda', '-m', 'whole_card'])],
        [Step('Tests on several ranks', on_ranks, needs=_TWO_RANKS)],
        [
            Step('Tests on one rank', [*quick, '--ignore=tests/distributed', '-n', workers]),
            Step('Demo', [*demo, '--work-dir', scratch / 'demo', *filter(None, [voc_folder])]),
        ],
    ]


def run(
    step: Step,
    python: Path,
    environment: Mapping[str, str],
    deadline: float,
    publish: Callable[[Result], None],
) -> Result:
    start = time.monotonic()
    with tempfile.NamedTemporaryFile() as output:

        def published(verdict: str) -> Result:
            text = Path(output.name).read_text(encoding='utf-8', errors='replace')
            publish(result := Result(step.title, verdict, time.monotonic() - start, text))
            return result

        process = subprocess.Popen(
            [python, '-W', 'ignore', *map(str, step.arguments)],
            cwd=stacks.ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            while process.poll() is None and (left := deadline - time.monotonic()) > 0:
                published('running')
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, _SECONDS_PER_UPDATE))
            if (status := process.poll()) is not None:
                verdict = _VERDICTS.get(status, 'FAILED')
            else:
                verdict = 'OUT OF TIME'
                process.send_signal(signal.SIGINT)  # pytest then lists what has failed so far
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_FINISH)
        finally:
            with suppress(ProcessLookupError):  # its ranks and workers must not keep the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        result = published(verdict)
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
    start, report = time.monotonic(), Report(args.output)
    packages = []
    if args.wheels:
        packages.append(scratch / 'packages')
        install(python, args.wheels, packages[0])
    environment = {**stacks.one_thread_environ(), **stacks.device_environ(args.device, *packages)}
    # Many images have no compiled Python files, and then each process takes 20 s to import torch.
    environment.update(PYTHONPYCACHEPREFIX=str(scratch / 'compiled'), PYTHONDONTWRITEBYTECODE='')
    environment['PYTHONUNBUFFERED'] = '1'

    def run_in_time(step: Step) -> Result:
        if step.needs and report.results[step.needs].verdict == _CANNOT_RUN:
            report.add(Result(step.title, _CANNOT_RUN, 0, f'See "{step.needs}".'))
            return report.results[step.title]
        deadline = start + min(step.ends_by, 60 * args.minutes)
        return run(step, python, environment, deadline, report.add)

    machine = run_in_time(Step('The machine', ['-c', _MACHINE]))
    print(machine.output)
    if machine.verdict != 'passed':
        print(f'{python} needs torch with a GPU, and mmdet or --wheels.', file=sys.stderr)
        return 2
    stages = first_stages(args.device)
    if not args.quick:
        stages += later_stages(args.device, scratch, args.voc_folder and args.voc_folder.resolve())
    for steps in stages:
        with ThreadPoolExecutor() as pool:
            list(pool.map(run_in_time, steps))
    print(f'Wrote {args.output}')
    return int(any(result.verdict != 'passed' for result in report.results.values()))


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument('--wheels', type=Path, help='a folder of wheels, if mmdet is not installed')
    parser.add_argument('--download', type=Path, help='only download those wheels, to this folder')
    parser.add_argument('--output', type=Path, default=Path('gpu_results.md'))
    parser.add_argument('--voc-folder', type=Path, help="the demo's data; default: drawn shapes")
    parser.add_argument('--minutes', type=float, default=60, help='give up after this long')
    parser.add_argument('--quick', action='store_true', help='only the first 4 minutes')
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
