"""Measures MemoryLeakHook: `python3 -m benchmarks leak_detection [scenario ...]`.

Each scenario trains a narrowed model in a process of its own, and prints what the hook reported.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import mean, median
from typing import Any, Callable

import torch

from mmoom import MemoryLeakHook
from mmoom.integrations.mmengine.runner import roots_of
from mmoom.leaks.object_sizes import measure_object_sizes
from tests.leaks import faults
from tests.support.runs import Call, Run, build


def prepare(folder: str, model: str, hooks: list, **arguments: Any) -> Run:
    hooks = [MemoryLeakHook(), *hooks]
    return build(model, hooks, work_dir=folder, log_level='ERROR', **arguments)


def reports(run: Run) -> list[dict]:
    fields = ('iter', 'action', 'holder', 'runs_out_at', 'message')
    return [{name: event[name] for name in fields} for event in run.events('leak')]


def train(folder: str, model: str, hooks: list, **arguments: Any) -> dict:
    run = prepare(folder, model, hooks, **arguments)
    run.runner.train()
    return dict(iterations=run.runner.iter, reports=reports(run))


def healthy(folder: str, model: str) -> dict:
    ema = dict(type='EMAHook')
    return train(folder, model, [ema], iters=50, epochs=10, val=dict(length=8))


def capped(folder: str, model: str, leak: float, room: int) -> dict:
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    hooks = [faults.list_on_a_module(leak), faults.cap_data(room)]
    run = prepare(folder, model, hooks, iters=5000, size=64 if model != 'toy' else None)
    try:
        run.runner.train()
    except (RuntimeError, MemoryError):
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    return dict(died_at=run.runner.iter + 1, reports=reports(run))


def cost(folder: str) -> dict:
    """The time of the hook's own calls in a healthy run, against that of the whole run."""
    hook, spent, clock = MemoryLeakHook(), [], []
    for stage in ('before_train_iter', 'after_train_iter'):

        def timed(*args: Any, call: Callable = getattr(hook, stage), **kwargs: Any) -> None:
            started = time.thread_time()
            call(*args, **kwargs)
            spent.append(time.thread_time() - started)

        setattr(hook, stage, timed)
    tick = Call(before_train_iter=lambda _: clock.append(time.thread_time()))
    logs = dict(checkpoint=None, logger=dict(type='LoggerHook', interval=50))
    run = build(
        'rtmdet', [tick, hook], work_dir=folder, iters=1200, log_level='ERROR', default_hooks=logs
    )
    run.runner.train()
    each = [(before + after) * 1e3 for before, after in zip(spent[::2], spent[1::2])]
    started = time.thread_time()
    measure_object_sizes(roots_of(run.runner))
    return dict(
        search_ms=round((time.thread_time() - started) * 1e3),
        warm_up_collection_ms=round(each[9]),
        early_hook_ms=round(mean(each[10:255]), 2),
        later_hook_ms=round(mean(each[1024:]), 2),
        step_ms=round(median(b - a for a, b in zip(clock, clock[1:])) * 1e3),
    )


def leaky(hooks: list, **arguments: Any) -> Callable[[str], dict]:
    return partial(train, model='rtmdet', hooks=hooks, iters=100, **arguments)


SCENARIOS: dict[str, Callable[[str], dict]] = {
    'list': leaky([faults.list_on_a_module()]),
    'sum': leaky([faults.running_sum()]),
    'losses': leaky([faults.SumOfLosses()]),
    'cache': leaky([], dataset=dict(transforms=[faults.CachingTransform()])),
    'workers': leaky([], dataset=dict(transforms=[faults.CachingTransform()]), workers=2),
    'small': leaky([faults.list_on_a_module(0.125)]),
    'tiny': partial(train, model='toy', hooks=[faults.list_on_a_module(1 / 128)], iters=3000),
    'queue': partial(train, model='rtmdet', hooks=[faults.bounded_queue(200)], iters=500),
    'capped': partial(capped, model='rtmdet', leak=0.5, room=150),
    'capped_toy': partial(capped, model='toy', leak=1, room=300),
    **{name: partial(healthy, model=name) for name in ('rtmdet', 'yolox', 'detr', 'faster_rcnn')},
    'cost': cost,
}


def main(names: list[str]) -> None:
    if set(names) - set(SCENARIOS):
        sys.exit(f'Choose from: {", ".join(SCENARIOS)}')
    if len(names) == 1:
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({'scenario': names[0], **SCENARIOS[names[0]](folder)}), flush=True)
    else:
        for name in names or SCENARIOS:
            subprocess.run([sys.executable, '-m', 'benchmarks.leak_detection', name], check=True)


if __name__ == '__main__':
    main(sys.argv[1:])
