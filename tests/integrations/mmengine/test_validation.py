from unittest import mock

import pytest

from tests.support.runs import ALL_HOOKS, Call, assert_same

BY_EPOCH = dict(
    iters=2,
    epochs=3,
    val=dict(length=2),
    changes=dict(dropout=0),
    param_scheduler=[
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=5),
        dict(type='ExponentialLR', gamma=0.5, by_epoch=True),
    ],
)
EMA = dict(type='EMAHook', momentum=0.5)


def failing_after(iteration):
    return Call(after_val_iter=lambda runner: runner.iter == iteration and {}['absent'])


def saved_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file() and path.suffix != '.py')


@pytest.mark.parametrize('others', [[], [EMA]])
def test_a_failed_validation_costs_no_training(train, tmp_path, others):
    folder = tmp_path / 'failed'
    with pytest.raises(KeyError, match='absent'):
        train('toy', [*others, *ALL_HOOKS, failing_after(4)], work_dir=folder, **BY_EPOCH)
    steps = []
    hooks = [*others, *ALL_HOOKS, Call(before_train_iter=lambda runner: steps.append(runner.iter))]
    resumed = train('toy', hooks, work_dir=folder, resume=True, **BY_EPOCH)
    assert steps == [4, 5]
    assert_same(resumed.weights, train('toy', others, **BY_EPOCH).weights)
    assert 'mmoom_before_val.pth, and --resume goes on' in ''.join(
        path.read_text() for path in folder.glob('*/*.log')
    )


def test_a_loop_by_iteration_resumes_where_its_validation_failed(train, tmp_path):
    settings = dict(iters=6, val=dict(length=2), val_interval=3, work_dir=tmp_path)
    with pytest.raises(KeyError, match='absent'):
        train('toy', [*ALL_HOOKS, failing_after(3)], **settings)
    steps = []
    note = Call(before_train_iter=lambda runner: steps.append(runner.iter))
    train('toy', [*ALL_HOOKS, note], resume=True, **settings)
    assert steps == [3, 4, 5]


@pytest.mark.parametrize('checkpoint', [None, dict(type='CheckpointHook', interval=2)])
def test_validations_that_end_well_leave_nothing_behind(train, tmp_path, checkpoint):
    settings = dict(BY_EPOCH, default_hooks=dict(checkpoint=checkpoint))
    run = train('toy', [EMA, *ALL_HOOKS], work_dir=tmp_path / 'guarded', **settings)
    stock = train('toy', [EMA], work_dir=tmp_path / 'stock', **settings)
    assert_same(run.weights, stock.weights)
    assert saved_in(tmp_path / 'guarded') == saved_in(tmp_path / 'stock')
    if checkpoint:
        assert (tmp_path / 'guarded' / 'last_checkpoint').read_text().endswith('epoch_3.pth')


def test_resume_is_not_pointed_at_non_finite_weights(train, tmp_path):
    hooks = [dict(type='AutoBatchHook'), failing_after(2)]
    with pytest.raises(KeyError, match='absent'):
        train('toy', hooks, work_dir=tmp_path, dataset=dict(faults={1: 'nan'}), **BY_EPOCH)
    assert not saved_in(tmp_path)


def test_a_run_goes_on_if_that_checkpoint_cannot_be_written(train):
    with mock.patch('torch.save', side_effect=OSError('Read-only file system')):
        run = train('toy', ALL_HOOKS, **BY_EPOCH)
    assert run.runner.iter == 6 and 'could not save a checkpoint before validation' in run.log
