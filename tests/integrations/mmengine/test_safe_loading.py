"""From torch 2.6, a run's own checkpoints load, and no other file runs code."""

import inspect
import os
import pickle
from fractions import Fraction

import mmengine.runner.checkpoint
import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer

from tests.support.runs import ALL_HOOKS, Call, assert_same, build

pytestmark = pytest.mark.skipif(
    not hasattr(torch.serialization, 'get_unsafe_globals_in_checkpoint')
    or 'torch.load(filename, map_location=map_location)'
    not in inspect.getsource(mmengine.runner.checkpoint.load_from_local),
    reason="this torch or this mmengine doesn't load safely",
)


def settings(epochs):
    hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1))
    return dict(iters=1, epochs=epochs, changes=dict(dropout=0), default_hooks=hooks)


def storing(value):
    return Call(before_train=lambda runner: runner.message_hub.update_info('stored', value))


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize('hook', [*ALL_HOOKS, dict(type='DivergenceHook')], ids=lambda h: h['type'])
def test_each_hook_resumes_a_stock_checkpoint_from_another_folder(train, hook):
    first = train('toy', [storing([np.float32(1), np.arange(3)])], **settings(1))
    before = set(torch.serialization.get_safe_globals())
    file = f'{first.runner.work_dir}/epoch_1.pth'
    resumed = train('toy', [hook], resume=True, load_from=file, **settings(2))
    assert_same(resumed.weights, train('toy', **settings(2)).weights)
    assert set(torch.serialization.get_safe_globals()) == before


def test_a_runs_own_checkpoint_may_hold_any_object(train, tmp_path):
    first = train('toy', [*ALL_HOOKS, storing(Fraction(1, 3))], work_dir=tmp_path, **settings(1))
    file = str(tmp_path / 'epoch_1.pth')
    tested = build('toy', ALL_HOOKS, work_dir=tmp_path, load_from=file, val=dict(length=2))
    tested.runner.test()
    assert_same(tested.weights, first.weights)
    resumed = train('toy', ALL_HOOKS, work_dir=tmp_path, resume=True, **settings(2))
    assert resumed.runner.message_hub.get_info('stored') == Fraction(1, 3)


@pytest.mark.parametrize('how', ['resume', 'load_from'])
@pytest.mark.parametrize('kind', ['call', 'attribute'])
def test_another_file_runs_no_code_even_under_the_name_of_an_own_one(train, tmp_path, how, kind):
    train('toy', ALL_HOOKS, work_dir=tmp_path, **settings(1))
    file, mark = tmp_path / 'epoch_1.pth', tmp_path / 'ran'
    extra = Calls(os.mkdir, str(mark)) if kind == 'call' else Calls(getattr, HistoryBuffer, 'mro')
    torch.save(dict(torch.load(file, weights_only=False), extra=extra), file)
    given = dict(resume=True) if how == 'resume' else dict(load_from=str(file))
    with pytest.raises(pickle.UnpicklingError):
        train('toy', ALL_HOOKS, work_dir=tmp_path, **given, **settings(2))
    assert not mark.exists()


def test_a_one_cycle_schedule_loads_safely(train):
    schedule = dict(type='OneCycleLR', eta_max=0.1, total_steps=9, by_epoch=False)
    first = train('toy', param_scheduler=[dict(schedule)], **settings(1))
    given = dict(resume=True, load_from=f'{first.runner.work_dir}/epoch_1.pth')
    resumed = train('toy', ALL_HOOKS[2:], param_scheduler=[schedule], **given, **settings(2))
    assert resumed.runner.iter == 2


@pytest.mark.parametrize('hooks', [ALL_HOOKS, ALL_HOOKS[2:]], ids=['all', 'memory_leak'])
def test_a_checkpoint_is_published(train, tmp_path, hooks):
    given = settings(1)
    given['default_hooks']['checkpoint']['published_keys'] = ['state_dict']
    train('toy', hooks, work_dir=tmp_path, **given)
    assert list(tmp_path.glob('epoch_1-*.pth'))
