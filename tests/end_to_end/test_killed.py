import os
import socket
import subprocess
import sys

import pytest

from tests.end_to_end.killed_detector import assert_kills_change_nothing
from tests.support import devices, jobs
from tests.support.resumable import Setup, events_in
from tools.demokit.shapes import COLOURS, draw_set
from tools.stacks import ROOT, device_environ, one_thread_environ

TWO_RANKS = """
import os, signal, sys
import torch.distributed as dist
from tests.support.resumable import RESUME, Kill, Setup

dist.init_process_group('gloo')
is_first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'
at = {('step', 7): Kill(signal.SIGKILL)} if is_first and dist.get_rank() == 1 else {}
result = Setup(epochs=2, accumulate=3).train(sys.argv[1], [RESUME], at)
if dist.get_rank() == 0:
    print(result.counts['step'], result.outcome)
dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize('model', ['yolox'])
def test_a_killed_detector_ends_as_the_stock_run(tmp_path, model):
    draw_set(tmp_path / 'shapes', train=10, val=0)
    assert_kills_change_nothing(model, tmp_path / 'shapes', COLOURS, 5, tmp_path)


@pytest.mark.only_on('cpu', reason='its ranks talk over gloo')
def test_the_manuals_torchrun_command_restarts_a_run_that_resumes_unasked(tmp_path):
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    (script := tmp_path / 'train.py').write_text(TWO_RANKS)
    options = ['--max_restarts=3', '--rdzv_backend=c10d', f'--rdzv_endpoint=127.0.0.1:{port}']
    variable = 'TORCH_DISABLE_SHARE_RDZV_TCP_STORE'
    manual = (ROOT / 'docs' / 'resume-hook.md').read_text()
    assert all(word in manual for word in (*options[:2], f'{variable}=1'))
    command = [sys.executable, '-m', 'torch.distributed.run', '--nproc_per_node=2', *options]
    environ = {**one_thread_environ(), **device_environ(devices.name(), ROOT), variable: '1'}
    environ.setdefault('GLOO_SOCKET_IFNAME', 'lo')
    ran = subprocess.run(
        [*command, '--monitor_interval=1', script, tmp_path],
        env=environ,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    stock = jobs.launch(Setup(epochs=2, accumulate=3), tmp_path / 'stock', ranks=2)
    assert f'5 {stock.outcomes[0]}' in ran.stdout
    assert [event['action'] for event in events_in(tmp_path, 'resume')] == ['exact']


@pytest.mark.quick
@pytest.mark.parametrize('status', [0, 1, 75, 138, 143])
def test_the_slurm_script_requeues_only_a_run_that_asks_for_it(tmp_path, status):
    """Slurm's two commands are stand-ins here."""
    for name, text in dict(srun=f'exit {status}', scontrol='echo "$@"').items():
        (tmp_path / name).write_text(f'#!/bin/sh\n{text}\n')
        (tmp_path / name).chmod(0o755)
    environ = dict(PATH=f'{tmp_path}:{os.environ["PATH"]}', SLURM_JOB_ID='7')
    command = ['bash', ROOT / 'examples' / 'slurm_job.sh', 'config.py']
    ran = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (status, 'requeue 7\n' * (status in (75, 138)))
