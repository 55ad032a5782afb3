import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from mmoom.integrations.mmengine.checkpoint import remember_epoch_start, save_rescue_checkpoint
from tests.support.runs import Call, assert_same, build

SCHEDULE = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=10),
    dict(type='ExponentialLR', gamma=0.5, by_epoch=True),
    dict(type='LinearMomentum', start_factor=0.5, by_epoch=False, end=10),
]
BY_EPOCH = dict(
    iters=4,
    epochs=3,
    param_scheduler=SCHEDULE,
    optim=dict(
        optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.01),
        paramwise_cfg=dict(norm_decay_mult=0.0),
    ),
)
BY_ITERATION = dict(iters=12, param_scheduler=SCHEDULE[:1])


def rescue_at(iteration, remember=True, **options):
    def save(runner):
        if runner.iter == iteration:
            save_rescue_checkpoint(runner, 'rescue.pth', **options)

    stages = dict(before_train_epoch=remember_epoch_start) if remember else {}
    return Call(before_train_iter=save, **stages)


def tracing(steps):
    def note(runner):
        group = runner.optim_wrapper.optimizer.param_groups[0]
        steps.append((runner.epoch, runner.iter, group['lr'], group.get('betas')))

    return Call(before_train_iter=note)


def saved_by(run):
    return str(Path(run.runner.work_dir) / 'rescue.pth')


@pytest.mark.parametrize(
    ('loop', 'saved_at', 'resumes_at'),
    [(BY_EPOCH, 6, 4), (BY_EPOCH, 4, 4), (BY_EPOCH, 2, 0), (BY_ITERATION, 6, 6)],
)
def test_a_resumed_run_misses_no_batch_and_follows_the_schedule(train, loop, saved_at, resumes_at):
    whole, resumed = [], []
    run = train('toy', [rescue_at(saved_at), tracing(whole)], **loop)
    train('toy', [tracing(resumed)], load_from=saved_by(run), resume=True, **loop)
    assert len(whole) == 12
    assert resumed == whole[resumes_at:]


def test_the_schedule_matches_the_recorded_iteration_when_no_epoch_start_was_noted(train):
    whole, resumed = [], []
    run = train('toy', [rescue_at(6, remember=False), tracing(whole)], **BY_EPOCH)
    train('toy', [tracing(resumed)], load_from=saved_by(run), resume=True, **BY_EPOCH)
    assert resumed[0] == whole[6]
    assert len(resumed) == 8


def test_it_holds_the_weights_from_before_the_iteration(train):
    run = train('toy', [rescue_at(3)], iters=6)
    assert_same(
        torch.load(saved_by(run), weights_only=False)['state_dict'], train('toy', iters=3).weights
    )


def test_saving_does_not_change_the_run(train):
    run = train('toy', [rescue_at(6)], **BY_EPOCH)
    assert_same(run.weights, train('toy', **BY_EPOCH).weights)
    assert 'call_hook' not in vars(run.runner)


@pytest.mark.parametrize(('for_resume', 'first_iteration'), [(True, 6), (False, 0)])
def test_a_bare_resume_finds_it_only_when_asked(train, for_resume, first_iteration):
    run = train('toy', [rescue_at(6, for_resume=for_resume)], **BY_ITERATION)
    steps = []
    train('toy', [tracing(steps)], work_dir=run.runner.work_dir, resume=True, **BY_ITERATION)
    assert steps[0][1] == first_iteration


def test_a_failed_save_leaves_the_earlier_file_and_the_schedule(tmp_path):
    def half_a_file(checkpoint, path, **_):
        Path(path).write_text('half')
        raise OSError('No space left on device')

    (tmp_path / 'rescue.pth').write_text('earlier')
    steps = []
    run = build('toy', [tracing(steps), rescue_at(6)], work_dir=tmp_path, **BY_EPOCH)
    full_disk = mock.patch('mmengine.runner.runner.save_checkpoint', half_a_file)
    with full_disk, pytest.raises(OSError, match='No space'):
        run.runner.train()
    assert [path.read_text() for path in tmp_path.glob('rescue*')] == ['earlier']
    assert run.runner.optim_wrapper.optimizer.param_groups[0]['lr'] == steps[-1][2]


SHARDED_RANK = """
import datetime, sys, torch
from tests.integrations.mmengine.test_checkpoint import build, rescue_at
folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
torch.distributed.init_process_group(
    'gloo', f'file://{folder}/group', datetime.timedelta(seconds=60), 2, rank
)
optimizer = dict(type='ZeroRedundancyOptimizer', optimizer_type='SGD', lr=1e-3, momentum=0.9)
hooks = [rescue_at(2)]
build('toy', hooks, work_dir=folder, world_size=2, optim=dict(optimizer=optimizer)).runner.train()
"""


@pytest.mark.process
def test_two_ranks_save_a_sharded_optimizers_whole_state(tmp_path):
    command = [sys.executable, '-c', SHARDED_RANK, str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[3]) for rank in '01']
    assert [rank.wait() for rank in ranks] == [0, 0]
    optimizer = torch.load(tmp_path / 'rescue.pth', weights_only=False)['optimizer']
    assert sorted(optimizer['state']) == optimizer['param_groups'][0]['params']
