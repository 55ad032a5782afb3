"""A kill leaves the folder as it is at that moment. So one run's folder is copied at each of its
file operations, and a run is resumed from each copy."""

import builtins
import io
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.runs import Call, assert_same, build

HOOK = dict(type='NaNSkipHook')


@pytest.fixture(autouse=True)
def without_the_pause_between_epochs(monkeypatch):
    monkeypatch.setattr('time.sleep', lambda _: None)


def files_in(folder):
    paths = [path for path in folder.iterdir() if path.is_file() and path.suffix != '.py']
    return {path.name: path.read_bytes() for path in paths}


def moments_of(run, folder, can_rename):
    """The folder's contents before and after each operation, and halfway through each write."""
    moments, is_reading = [], []

    def note():
        if not is_reading:
            is_reading.append(True)
            if (files := files_in(folder)) not in moments[-1:]:
                moments.append(files)
            is_reading.clear()

    def noting(operation):
        def call(*args, **kwargs):
            note()
            result = operation(*args, **kwargs)
            note()
            return result

        return call

    def save_in_halves(checkpoint, file, save=torch.save):
        save(checkpoint, whole := io.BytesIO())
        for half in (whole.getvalue()[:20000], whole.getvalue()[20000:]):
            file.write(half)
            note()

    operations = [(os, 'remove'), (os, 'fsync'), (builtins, 'open'), (shutil, 'copyfile')]
    with ExitStack() as stack:
        if not can_rename:
            stack.enter_context(mock.patch.object(Path, 'replace', side_effect=PermissionError))
        for owner, name in (*operations, (Path, 'open'), (Path, 'replace'), (Path, 'unlink')):
            stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
        stack.enter_context(mock.patch('torch.save', save_in_halves))
        run.runner.train()
    return moments


def run_in(folder, by_epoch, interval, **more):
    """Each validation gives a better score than the last."""
    checkpoint = dict(type='CheckpointHook', by_epoch=by_epoch, interval=interval)
    checkpoint.update(max_keep_ckpts=1, save_best='auto', rule='greater')
    better = Call(before_val=lambda runner: runner.message_hub.update_info('best_score', 0))
    length = dict(iters=1, epochs=3) if by_epoch else dict(iters=3, dataset=dict(length=2))
    return build(
        'toy',
        [HOOK, better],
        work_dir=folder,
        val=dict(length=2),
        val_interval=1,
        changes=dict(dropout=0, depth=1),
        default_hooks=dict(checkpoint=checkpoint),
        log_level='ERROR',
        **length,
        **more,
    )


@pytest.mark.parametrize(('by_epoch', 'interval'), [(True, 1), (False, 2)])
def test_a_run_resumes_after_a_kill_at_any_file_operation(tmp_path, by_epoch, interval):
    reference = run_in(tmp_path, by_epoch, interval)
    moments = moments_of(reference, tmp_path, can_rename=True)
    assert len(moments) > 20
    has_regular = has_best = False
    tried = []
    for files in moments:
        whole = {name: data for name, data in files.items() if not name.endswith('.partial')}
        bests = [name for name in whole if name.startswith('best')]
        assert bests or not has_best, 'the best checkpoint was lost'
        assert 'last_checkpoint' in files or not has_regular, 'the run would start anew'
        has_best |= bool(bests)
        has_regular |= b'before_val' not in files.get('last_checkpoint', b'before_val')
        if whole in tried:
            continue
        tried.append(whole)
        for name in files_in(tmp_path):
            (tmp_path / name).unlink()
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        assert all(torch.load(tmp_path / name, weights_only=False) for name in bests)
        resumed = run_in(tmp_path, by_epoch, interval, resume=True)
        resumed.runner.train()
        assert_same(resumed.weights, reference.weights)


def test_on_a_mount_that_cannot_rename_the_pointer_names_only_whole_files(tmp_path):
    moments = moments_of(run_in(tmp_path, True, 1), tmp_path, can_rename=False)
    named = [one[Path(at.decode()).name] for one in moments if (at := one.get('last_checkpoint'))]
    assert named and all(torch.load(io.BytesIO(one), weights_only=False) for one in set(named))
    assert not [name for name in files_in(tmp_path) if name.endswith('.partial')]
