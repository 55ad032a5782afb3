"""Train RTMDet through a NaN batch, a memory cap and a leak, with and without mmoom's hooks."""

from __future__ import annotations

import subprocess
import sys
import textwrap
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import stacks
from demokit import summary, training, voc

# MemoryLeakHook needs about 90 iterations to be sure of a leak, and an epoch has 32.
_FEWEST_EPOCHS = 3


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
    python = stacks.ensure(stacks.mmdet_stack())
    work_dir = args.work_dir.resolve()
    work_dir.mkdir(parents=True, exist_ok=True)
    environment = {**stacks.one_thread_environ(), 'PYTHONPATH': str(stacks.ROOT / 'tools')}
    if selection is None:
        drawn = work_dir / 'shapes'
        subprocess.run([python, '-m', 'demokit.shapes', drawn], env=environment, check=True)
        selection = voc.select(drawn)
    environment.update(DEMO_DATA=str(selection.save(work_dir)), DEMO_EPOCHS=str(args.epochs))

    print(
        f'Training RTMDet on {selection.folder} twice, side by side, with the same three faults:\n'
        'an image with a NaN, a hook that leaks, and a memory cap that the last epoch exceeds.\n'
        'The log of the run with the hooks:',
        flush=True,
    )
    with training.launched(python, 'without_hooks', work_dir, environment) as stock:
        with training.launched(python, 'with_hooks', work_dir, environment) as guarded:
            for line in guarded.follow():
                show(line.replace(f'{selection.folder}/JPEGImages/', ''))
        stock.process.wait()

    print(f'\n{summary.compare(stock.result(), guarded.result())}\n', flush=True)
    report = [python, '-m', 'mmoom', 'report', guarded.folder]
    return int(bool(subprocess.call(report, env=environment) or guarded.process.returncode))


if __name__ == '__main__':
    try:
        sys.exit(main(parse_arguments()))
    except (voc.BadFolder, OSError) as error:
        print(f'demo.py: {error}', file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
