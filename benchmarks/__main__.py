"""Run a benchmark in the stack that it needs, setting that up first. Any Python can start it."""

from __future__ import annotations

import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, RawDescriptionHelpFormatter

from tools import stacks

# name: (its stack, what it measures)
BENCHMARKS = {
    'cost': (stacks.STABLE, "a healthy step's time, alone and under DDP"),
    'trainers': (stacks.TRAINERS, "a healthy step's time in Transformers and in Lightning"),
    'plans': (stacks.LEGACY, "each exact plan's memory and time"),
    'contract': (stacks.LATEST, 'each allocation fails in turn, and random models train'),
    'least_memory': (stacks.SIMULATED, 'the least memory with the same weights, simulated'),
    'split_cost': (stacks.SIMULATED, "an exact split's multiply-adds, simulated"),
    'gpu_memory': (stacks.SIMULATED, "limits under CUDA's allocator, and the update's distance"),
    'gpu_times': (stacks.SIMULATED, 'times on a card; it takes healthy, rescues or ranks'),
    'peers': (stacks.BENCH, 'other trainers, under the same caps and faults'),
    'bccd': (stacks.BENCH, 'mAP after real training; it takes the folder of the BCCD set'),
    'divergence': (stacks.STABLE, 'runs that diverge, and false alarms; it takes that folder too'),
    'resume': (stacks.STABLE, 'runs that are killed and resumed; it takes kills, time or bccd'),
    'several_optimizers': (stacks.MMAGIC, "what a GAN's copy of its weights costs"),
    'sweep': (stacks.STABLE, "the toolboxes' shipped configs"),
    'leak_detection': (stacks.STABLE, 'how soon leaks are named, and false alarms'),
    'check': (stacks.STABLE, "`mmoom check`'s time and memory, and the look at a step's targets"),
    'explain_stream': (stacks.STABLE, '`mmoom explain` on long logs'),
}


def main() -> int:
    parser = ArgumentParser(
        prog='python3 -m benchmarks',
        description=__doc__,
        epilog='\n'.join(f'{name:20}{what}' for name, (_, what) in BENCHMARKS.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument('--device', choices=stacks.DEVICES, default='cpu', help='default: cpu')
    parser.add_argument('name', choices=BENCHMARKS, metavar='NAME', help='one of those below')
    parser.add_argument('arguments', nargs=REMAINDER, help="the benchmark's own")
    args = parser.parse_args()
    python = stacks.python_for(args.device, on_cpu=BENCHMARKS[args.name][0])
    environment = {**stacks.one_thread_environ(), **stacks.device_environ(args.device, stacks.ROOT)}
    command = [str(python), '-W', 'ignore', '-m', f'benchmarks.{args.name}', *args.arguments]
    return subprocess.call(command, env=environment)


if __name__ == '__main__':
    sys.exit(main())
