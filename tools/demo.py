"""Train RTMDet through a NaN, a spike, a memory cap, a leak and a kill, with and without mmoom."""

from __future__ import annotations

import subprocess
import sys
import textwrap
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

import stacks
from demokit import summary, training, voc

# MemoryLeakHook needs about 90 iterations to be sure of a leak, and an epoch has 32.
_FEWEST_EPOCHS = 3
# By device: how much larger the images are, and the cap. CUDA reserves up to 20 MiB at a time, and
# cuDNN adds workspaces, so on a real GPU only larger images set the epochs clearly apart.
_SIZES = dict(cpu=(1, '32MiB'), simulated=(1, '44MiB'), cuda=(4, '560MiB'))


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        'folder', metavar='VOC_FOLDER', nargs='?', type=Path, help='default: draw a set of shapes'
    )
    parser.add_argument('--epochs', type=int, default=5, help='default: %(default)s')
    parser.add_argument(
        '--work-dir',
        type=Path,
        default=stacks.ROOT / 'work_dirs' / 'demo' / time.strftime('%Y%m%d_%H%M%S'),
        help='a new or empty folder; default: work_dirs/demo/<time>',
    )
    parser.add_argument('--device', choices=stacks.DEVICES, default='cpu', help='default: cpu')
    parser.add_argument(
        '--reference',
        action='store_true',
        help='also train without the faults, and compare weights',
    )
    args = parser.parse_args()
    if args.epochs < _FEWEST_EPOCHS:
        parser.error(
            f'--epochs must be at least {_FEWEST_EPOCHS}, or the run ends before the leak shows'
        )
    if args.work_dir.exists() and (args.work_dir.is_file() or any(args.work_dir.iterdir())):
        parser.error(f'--work-dir must be a new or empty folder, and {args.work_dir} is not')
    return args


def show(log_line: str) -> None:
    short = textwrap.fill(log_line, 98, max_lines=2, subsequent_indent='  ')
    print(textwrap.indent(short, '  '), flush=True)


def main(args: Namespace) -> int:
    selection = voc.select(args.folder) if args.folder else None  # before the long set-up
    python = stacks.python_for(args.device)
    work_dir = args.work_dir.resolve()
    work_dir.mkdir(parents=True, exist_ok=True)
    environment = stacks.one_thread_environ()
    environment.update(stacks.device_environ(args.device, stacks.ROOT / 'tools'))
    if selection is None:
        drawn = work_dir / 'shapes'
        subprocess.run([python, '-m', 'demokit.shapes', drawn], env=environment, check=True)
        selection = voc.select(drawn)
    environment.update(DEMO_DATA=str(selection.save(work_dir)), DEMO_EPOCHS=str(args.epochs))
    scale, limit = _SIZES[args.device]
    environment.update(DEMO_SCALE=str(scale), DEMO_MEMORY_LIMIT=limit)

    print(
        f'Training RTMDet on {selection.folder} twice, side by side, with the same four faults:\n'
        'an image with a NaN, a 16-bit image, a hook that leaks, and a memory cap that the last\n'
        'epoch exceeds. The run with the hooks is also killed once. Its log:',
        flush=True,
    )
    names = ['with_hooks', 'without_hooks', *(['reference'] if args.reference else [])]
    with ExitStack() as stack:
        guarded, stock, *references = (
            stack.enter_context(training.launched(python, name, work_dir, environment))
            for name in names
        )
        for line in guarded.follow_through_a_kill():
            show(line.replace(f'{selection.folder}/JPEGImages/', ''))
        for run in (stock, *references):
            run.process.wait()

    print(f'\n{summary.compare(stock.result(), guarded.result())}', flush=True)
    failed = guarded.process.returncode
    if references and not failed:
        checkpoints = [run.folder / f'epoch_{args.epochs}.pth' for run in (guarded, *references)]
        failed = subprocess.call([python, '-m', 'demokit.weights', *checkpoints], env=environment)
    print(flush=True)
    report = [python, '-m', 'mmoom', 'report', guarded.folder]
    return int(bool(subprocess.call(report, env=environment) or failed))


if __name__ == '__main__':
    try:
        sys.exit(main(parse_arguments()))
    except (voc.BadFolder, OSError) as error:
        print(f'demo.py: {error}', file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
