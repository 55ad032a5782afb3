import copy
import errno
from pathlib import Path
from unittest import mock

import pytest
import torch

from mmoom import TrainingStopped
from mmoom.integrations.mmengine.checkpoint_files import Pointer, write_checkpoint
from tests.support import card, faults
from tests.support.runs import ALL_HOOKS, Call, assert_same, build

ONLY_THE_LAST = dict(type='CheckpointHook', by_epoch=False, interval=2, max_keep_ckpts=1)
SETTINGS = dict(iters=4, default_hooks=dict(checkpoint=ONLY_THE_LAST))


def failing_save(fault, times):
    """From iteration 4's checkpoint on, torch.save writes a little, and then calls `fault`."""
    save, left = torch.save, [times]

    def fails(checkpoint, file, *args, **kwargs):
        if checkpoint['meta']['iter'] == 4 and left[0] > 0:
            left[0] -= 1
            file.write(b'half')
            fault()
        save(checkpoint, file, *args, **kwargs)

    return mock.patch('torch.save', fails)


def as_the_zip_writer_fails():
    try:
        raise MemoryError
    finally:
        raise RuntimeError('[enforce fail at inline_container.cc:424] . unexpected pos 704 vs 598')


def disk_full():
    raise OSError(errno.ENOSPC, 'No space left on device')


def files_in(folder):
    return sorted(path.name for path in Path(folder).glob('*.pth*'))


def stored(run, name):
    return torch.load(Path(run.runner.work_dir) / name, weights_only=False)


def test_checkpoints_are_those_of_a_run_without_the_hooks(train):
    run, stock = train('toy', ALL_HOOKS, **SETTINGS), train('toy', **SETTINGS)
    assert files_in(run.runner.work_dir) == files_in(stock.runner.work_dir) == ['iter_4.pth']
    ours, theirs = (stored(one, 'iter_4.pth') for one in (run, stock))
    assert_same(ours['state_dict'], theirs['state_dict'])
    assert set(ours) == {*theirs, 'mmoom'}
    assert not {'save_checkpoint', 'resume', 'load_or_resume'} & set(vars(run.runner))


@pytest.mark.parametrize('fault', [faults.fail_allocation, as_the_zip_writer_fails, disk_full])
def test_a_save_that_fails_once_is_made_again(train, fault):
    with failing_save(fault, times=1):
        run = train('toy', ALL_HOOKS, **SETTINGS)
    assert files_in(run.runner.work_dir) == ['iter_4.pth']
    assert_same(stored(run, 'iter_4.pth')['state_dict'], run.weights)
    assert len(run.events('checkpoint', 'retry')) == (fault is not disk_full)


def test_a_save_that_never_fits_is_named_and_the_previous_checkpoint_stays(train, tmp_path):
    stop = pytest.raises(TrainingStopped, match='Memory ran out while saving a checkpoint')
    with failing_save(as_the_zip_writer_fails, times=2), stop:
        train('toy', ALL_HOOKS, work_dir=tmp_path, **SETTINGS)
    assert files_in(tmp_path) == ['iter_2.pth']
    resumed = train('toy', ALL_HOOKS, work_dir=tmp_path, resume=True, **SETTINGS)
    assert resumed.runner.iter == 4 and 'iter_2.pth' in resumed.log


def test_a_disk_error_leaves_the_previous_checkpoint(train, tmp_path):
    broken = mock.Mock(side_effect=OSError(errno.EIO, 'Input/output error'))
    with failing_save(broken, times=2), pytest.raises(OSError, match='Input/output'):
        train('toy', ALL_HOOKS, work_dir=tmp_path, **SETTINGS)
    assert files_in(tmp_path) == ['iter_2.pth']


@pytest.mark.parametrize(
    ('options', 'kept'),
    [
        ({}, 'iter_2.pth'),
        (dict(filename_tmpl='latest.pth'), 'latest.pth'),
        (dict(backend_args=dict(backend='local')), 'iter_2.pth'),
        (dict(file_client_args=dict(backend='disk')), 'iter_2.pth'),
    ],
)
def test_a_disk_that_stays_full_leaves_the_only_checkpoint(train, tmp_path, options, kept):
    settings = dict(work_dir=tmp_path, default_hooks=dict(checkpoint={**ONLY_THE_LAST, **options}))
    stop = pytest.raises(TrainingStopped, match=rf'no room.*--resume goes on from .*{kept}')
    with failing_save(disk_full, times=9), stop:
        train('toy', ALL_HOOKS, **copy.deepcopy(settings))
    assert files_in(tmp_path) == [kept]
    resumed = train('toy', ALL_HOOKS, resume=True, **settings)
    assert 'resumed epoch: 0, iter: 2' in resumed.log


def test_a_full_disk_leaves_the_best_checkpoint(train, tmp_path):
    best = dict(ONLY_THE_LAST, interval=-1, save_last=False, save_best='auto', rule='greater')
    forget = Call(before_val=lambda runner: runner.message_hub.update_info('best_score', 0))
    save = torch.save

    def fails(checkpoint, file):
        is_late_best = checkpoint['meta']['iter'] >= 4 and 'optimizer' not in checkpoint
        disk_full() if is_late_best else save(checkpoint, file)

    settings = dict(val=dict(length=2), val_interval=2, default_hooks=dict(checkpoint=best))
    with mock.patch('torch.save', fails), pytest.raises(TrainingStopped, match='no room'):
        train('toy', [*ALL_HOOKS, forget], work_dir=tmp_path, **settings)
    assert files_in(tmp_path) == ['best_test_count_iter_2.pth', 'mmoom_before_val.pth']


def test_a_write_that_the_system_refuses_does_not_abort_the_process(tmp_path):
    """On torch 1.13, the zip writer's destructor did."""
    resource = pytest.importorskip('resource')
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint, pointer = dict(weights=torch.zeros(2**24)), Pointer(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, before[1]))
    try:
        with pytest.raises(OSError, match='too large'):
            write_checkpoint(checkpoint, str(tmp_path / 'a.pth'), pointer, lambda _: None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not files_in(tmp_path)


@pytest.mark.parametrize('how', [{}, dict(backend_args=dict(backend='local'))])
def test_a_checkpoint_that_keeps_its_name_is_not_removed_as_the_old_one(train, how):
    hooks = dict(checkpoint=dict(ONLY_THE_LAST, filename_tmpl='latest.pth', **how))
    assert files_in(train('toy', ALL_HOOKS, default_hooks=hooks).runner.work_dir) == ['latest.pth']


@card.needs_cuda
def test_a_resume_that_fills_the_gpu_loads_on_the_host(train, tmp_path):
    load = torch.load

    def only_on_the_host(file, map_location=None, **kwargs):
        if map_location != 'cpu':
            faults.fail_allocation()
        return load(file, map_location, **kwargs)

    first = train('toy', ALL_HOOKS, **{**SETTINGS, 'iters': 2})
    resume = dict(SETTINGS, resume=True, load_from=f'{first.runner.work_dir}/iter_2.pth')
    expected = train('toy', **resume)
    with mock.patch('torch.load', only_on_the_host):
        run = train('toy', ALL_HOOKS, **resume)
    assert 'loaded on the host' in run.events('checkpoint', 'retry')[0]['message']
    assert_same(run.weights, expected.weights)
    assert_same(run.optimizer_state, expected.optimizer_state)


def test_a_checkpoint_that_fits_nowhere_is_named(train, tmp_path):
    train('toy', ALL_HOOKS, work_dir=tmp_path, **SETTINGS)
    stop = pytest.raises(TrainingStopped, match='Memory ran out while loading the checkpoint')
    with mock.patch('torch.load', side_effect=MemoryError), stop:
        train('toy', ALL_HOOKS, work_dir=tmp_path, resume=True, **SETTINGS)


def test_a_resume_passes_on_any_other_error(tmp_path):
    (tmp_path / 'cut.pth').write_bytes(b'PK\x03\x04')
    resume = dict(resume=True, load_from=str(tmp_path / 'cut.pth'), work_dir=tmp_path)
    with pytest.raises(Exception) as stock:
        build('toy', [Call()], **resume).runner.train()
    with pytest.raises(stock.type) as guarded:
        build('toy', ALL_HOOKS, **resume).runner.train()
    assert str(guarded.value) == str(stock.value)
