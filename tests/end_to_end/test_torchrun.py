import shlex
import socket
import sys

import pytest
import torch

from tests.end_to_end.launch import PREFIXED_HOOKS, launch, one_epoch, voc_loader
from tests.support.runs import assert_same
from tools.demokit.shapes import COLOURS, draw_set


def torchrun(folder):
    """A script that starts its arguments as two ranks, on a free port of this machine."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    options = f'--nproc_per_node=2 --master_addr=127.0.0.1 --master_port={port}'
    script = folder / 'torchrun.sh'
    script.write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m torch.distributed.run {options} "$@"\n'
    )
    script.chmod(0o755)
    return script


@pytest.mark.slow
@pytest.mark.only_on(
    'cpu', reason='its launcher is set up for CPU ranks; tests/distributed has the others'
)
def test_rtmdet_survives_one_ranks_faults_under_torchrun(tmp_path):
    def train(name, hooks):
        loader = voc_loader(tmp_path / 'shapes', 'train', COLOURS, batch=2, side=128)
        loader['dataset']['pipeline'].insert(-1, dict(type='Pad', size=(128, 128)))
        config = one_epoch('rtmdet', loader, [])
        config['model']['use_syncbn'] = False
        config.update(
            custom_imports=dict(imports=['cpu_ranks']),
            custom_hooks=[*hooks, dict(type='LastRankFaults', reference=not hooks)],
            model_wrapper_cfg=dict(type='CpuDDP'),
        )
        run = launch(config, tmp_path / name, '--launcher', 'pytorch', python=torchrun(tmp_path))
        run.succeeded()
        return run, [torch.load(run.work_dir / f'rank{rank}.pth') for rank in range(2)]

    draw_set(tmp_path / 'shapes', train=20, val=0)
    run, weights = train('guarded', PREFIXED_HOOKS)
    for actual, expected in zip(weights, train('reference', [])[1]):
        assert_same(actual, expected)
    (skip,) = run.events('non_finite', 'skip')
    assert f'on rank 1. {skip["samples"][0]["file"]} has' in run.log
    assert [event['iter'] for event in run.events('oom', 'recompute')] == [3, 4]
    assert len(list(run.work_dir.glob('*/mmoom/events_rank*.jsonl'))) == 2
