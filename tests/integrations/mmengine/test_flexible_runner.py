"""Checkpoints and validation. tests/integrations/test_contract.py has FlexibleRunner's steps."""

from pathlib import Path

import pytest

from mmoom import TrainingStopped
from mmoom.integrations.mmengine.runner import averages_of
from tests.support import faults, separate
from tests.support.runs import ALL_HOOKS, Call, assert_same, build

pytest.importorskip('mmengine', minversion='0.8')  # for FlexibleRunner

from mmengine._strategy import DDPStrategy, SingleDeviceStrategy
from mmengine.runner import FlexibleRunner

FLEXIBLE = dict(runner_type=FlexibleRunner, launcher='none')
GUARD = dict(type='GuardHook')


class Crash(Exception):
    pass


def crash_in(iteration):
    def crash(runner):
        if runner.iter == iteration:
            raise Crash

    return Call(before_train_iter=crash)


@pytest.mark.parametrize('epochs', [None, pytest.param(3, marks=pytest.mark.slow)])
def test_a_run_that_crashed_resumes_exactly_from_mmooms_checkpoint(train, tmp_path, epochs):
    length = dict(iters=3, epochs=3) if epochs else dict(iters=9, val_interval=4)
    schedule = dict(type='ExponentialLR', gamma=0.9, by_epoch=False)
    settings = dict(FLEXIBLE, val={'length': 2}, param_scheduler=schedule, **length)
    settings.update(optim=dict(accumulative_counts=2))
    folder = tmp_path / 'crashed'
    with pytest.raises(Crash):
        train('toy', [dict(GUARD, interval=1e-9), crash_in(5)], work_dir=folder, **settings)
    resumed = train('toy', [GUARD], work_dir=folder, resume=True, **settings)
    assert [event['iter'] for event in resumed.events('resume', 'exact')] == [5]
    assert_same(resumed.weights, train('toy', **settings).weights)
    assert 'could not' not in resumed.log


def test_a_run_with_an_ema_resumes(train):
    hooks, settings = [dict(type='EMAHook', momentum=0.3), GUARD], dict(FLEXIBLE, iters=5)
    whole = train('toy', hooks, default_hooks=separate.SAVING, **settings)
    resumed = train('toy', hooks, resume=f'{whole.runner.work_dir}/iter_3.pth', **settings)
    stock = train('toy', hooks[:1], **settings)
    assert resumed.events('resume', 'exact')
    for run in (whole, resumed):
        assert_same(*(averages_of(one.runner)[0].state_dict() for one in (run, stock)))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(train):
    whole = train('toy', [GUARD], iters=6, default_hooks=separate.SAVING, **FLEXIBLE)
    folder = Path(whole.runner.work_dir)
    (folder / 'iter_6.pth').write_bytes(b'PK')
    resumed = train('toy', [GUARD], iters=6, work_dir=folder, resume=True, **FLEXIBLE)
    assert resumed.events('checkpoint', 'fall_back')
    assert_same(resumed.weights, whole.weights)


def test_a_rescue_checkpoint_resumes_with_the_counters(train, tmp_path):
    hooks, folder = [dict(type='NaNSkipHook', max_consecutive=2)], tmp_path / 'stopped'
    with pytest.raises(TrainingStopped, match=r'mmoom_iter_3\.pth'):
        bad = dict(faults={4: 'nan', 6: 'nan'})
        train('toy', hooks, iters=5, dataset=bad, work_dir=folder, **FLEXIBLE)
    resumed = train('toy', hooks, iters=5, resume=str(folder / 'mmoom_iter_3.pth'), **FLEXIBLE)
    assert resumed.runner.iter == 5
    assert resumed.events('non_finite', 'summary')[0]['skipped'] == 2


def test_validation_and_testing_are_split_to_fit(tmp_path):
    hooks = [*ALL_HOOKS, faults.AtMostInValidation(1)]
    run = build('toy', hooks, val=dict(batch=4), work_dir=tmp_path, **FLEXIBLE)
    run.runner.train()
    assert run.runner.val() == run.runner.test() == {'test/count': 4}
    assert {event['phase'] for event in run.events('oom', 'split')} == {'val', 'test'}


@pytest.mark.slow
def test_ddp_strategy_validates_and_resumes_on_two_ranks(on_ranks):
    on_ranks(2, separate.flexible_runner_validates_and_resumes)


@pytest.mark.parametrize(
    ('name', 'base'),
    [
        ('FSDPStrategy', DDPStrategy),
        ('DeepSpeedStrategy', SingleDeviceStrategy.__base__),
        ('ColossalAIStrategy', SingleDeviceStrategy.__base__),
        ('OwnStrategy', SingleDeviceStrategy.__base__),
    ],
)
def test_other_strategies_are_refused_by_name_before_they_build_the_model(tmp_path, name, base):
    run = build('toy', [dict(type='MemoryLeakHook')], work_dir=tmp_path, **FLEXIBLE)
    run.runner.strategy.__class__ = type(name, (base,), {})  # the real ones need their libraries
    with pytest.raises(TrainingStopped, match=f'not {name}'):
        run.runner.train()
    assert isinstance(run.runner.model, dict)
